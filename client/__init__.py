"""The trainer's side: `DataServiceDataset`, which turns steps into reads."""
