"""Each module here gives one library's single environments Gymnasium's `reset` and `step`.

An environment is told by the names of its classes, so none of the libraries is imported.
"""
