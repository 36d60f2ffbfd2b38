"""The sequential passes over a hierarchy. They run on the host, compiled or as plain Python."""
