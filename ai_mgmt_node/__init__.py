"""The AI model management node: validates local models and aggregates them into federated models."""
