"""The site's submit filter, which may change or refuse a job. It runs in processes of its own."""
