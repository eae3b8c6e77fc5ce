"""The report: tables, figures and one offline HTML page. It does not import PyTorch."""
