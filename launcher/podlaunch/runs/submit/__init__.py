"""What happens before a run has a controller: checking, sizing, naming and bringing hosts up."""
