"""The places where a report can lie."""
