"""Where records are kept: the contract, the record format, and one module per back end."""
