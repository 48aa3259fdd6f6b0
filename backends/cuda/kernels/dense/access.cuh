// Typed access to memory by its integer address.

template <typename T> DEVICE T &shared_at(u32 address) { return *(T *)__cvta_shared_to_generic(address); }
template <typename T> DEVICE T &global_at(u64 address) { return *(T *)__cvta_global_to_generic(address); }
