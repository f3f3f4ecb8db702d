"""Every use of private PyTorch API. tests/test_contract.py pins the facts that it relies on."""
