// The steps that only read the cache.

KERNEL(cache_find, CacheParams) {
  take_turn();
  FOR_EACH(i, p.keys.len) {
    *ARRAY(i32, element(&p.data, i, 0)) = find_slot(&p, checked_key(&p, i, integer(&p.keys, i)));
  }
}

KERNEL(cache_gather, CacheParams) {
  SHARED Copies copies;
  take_turn();
  FOR_EACH_TILE(first, p, p.keys.len) {
    const u64 i = first + thread_index();
    begin_copies(&copies);
    if (thread_index() < p.tile && i < p.keys.len) {
      add_copy(&copies, latest_row(&p, checked_key(&p, i, integer(&p.keys, i))), element(&p.data, i, 0));
    }
    make_copies(&p, &copies, p.unit, data_step(&p), 0);
  }
}

// Whether an offset lies among the keys and is not above the next one.
DEVICE bool is_sound_offset(const CacheParams *p, u64 index) {
  const i64 offset = integer(&p->offsets, index);
  const bool in_order = index + 1 == p->offsets.len || offset <= integer(&p->offsets, index + 1);
  return in_order && (u64)offset <= p->keys.len;
}

DEVICE void check_offsets(const CacheParams *p) {
  FOR_EACH(index, p->offsets.len) {
    if (!is_sound_offset(p, index)) raise_alarm(p, BAD_OFFSET, index, integer(&p->offsets, index));
  }
}

// The first half of pooling: leaves the address of each key's row in the workspace.
KERNEL(cache_locate, CacheParams) {
  take_turn();
  check_offsets(&p);
  FOR_EACH(i, p.keys.len) ARRAY(u64, p.workspace)[i] = latest_row(&p, checked_key(&p, i, integer(&p.keys, i)));
}

KERNEL(cache_map_keys, CacheParams) {
  take_turn();
  check_offsets(&p);
  const u32 features = (u32)p.features.len;
  const u64 bags = (p.offsets.len - 1) / features;
  FOR_EACH(i, p.keys.len) {
    // The number of features that start at or before this position, with the end of the last as one more.
    u32 started = 0;
    for (u32 end = features + 1; started < end;) {
      const u32 middle = (started + end) / 2;
      if (integer(&p.offsets, middle * bags) <= (i64)i) {
        started = middle + 1;
      } else {
        end = middle;
      }
    }
    const i64 index = integer(&p.keys, i);
    const i64 start = started && started <= features ? *ARRAY(i64, element(&p.features, started - 1, 0)) : -1;
    i64 key = -1;
    if (start >= 0 && index >= 0) {
      if (index < *ARRAY(i64, element(&p.features, started - 1, 1)) && index < (i64)p.table.len - start) {
        key = start + index;
      } else {
        raise_alarm(&p, BAD_INDEX, i, index);
      }
    }
    *ARRAY(i64, element(&p.data, i, 0)) = key;
  }
}
