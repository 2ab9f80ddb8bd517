"""All that aotc patches in Dynamo, or reads of its private state, while it traces."""
