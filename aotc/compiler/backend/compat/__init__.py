"""All that aotc patches or calls in Inductor and Triton, and its rewrites of the code that they generate."""
