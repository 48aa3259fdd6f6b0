// The example back end, with its table changed by the statement CHANGE and its entry point named ENTRY.

#define polygemm_backend_v1 example_table
#include "../../../core/examples/backend.c"
#undef polygemm_backend_v1

#ifndef ENTRY
#define ENTRY polygemm_backend_v1
#endif

uint32_t no_candidates(PgHandle device, uint32_t op, const void *problem, const PgSink *sink, PgFailure *failure) {
  return PG_STATUS_OK;
}

uint32_t no_driver(const PgSink *sink, PgFailure *failure) { return FAIL(PG_STATUS_UNAVAILABLE, "its driver is asleep"); }

// What follows the table would crash a host that took it for entries.
static union {
  PgTable table;
  unsigned char bytes[2 * sizeof(PgTable)];
} room;

const PgTable *ENTRY(void) {
  PgTable table = *example_table();
  CHANGE;
  memset(&room, 0xff, sizeof room);
  memcpy(&room, &table, table.size < sizeof table ? table.size : sizeof table);
  return &room.table;
}
