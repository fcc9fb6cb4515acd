"""Flatbuffers to and from the schema's objects. The generated code is several times slower, and checks nothing."""
