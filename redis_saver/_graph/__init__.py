"""Everything that leans on how LangGraph runs a graph."""
