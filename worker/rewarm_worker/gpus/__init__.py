"""GPUs: one interface, over physical ones and over Thunder's virtual ones."""
