"""The environment classes that ship with the project. Each is written as a user's would be."""
