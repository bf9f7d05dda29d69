"""The demonstration, and the throwaway database that it, the benchmarks and the tests run on."""
