"""One indexed view of a GraphDef, and the structures that can be read from it."""
