"""Follow the batch through a graph, and make the graph of another batch size."""
