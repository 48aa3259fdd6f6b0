//! The Level Zero back end as a plug-in file.

polygemm_core::export_backend!(polygemm_level_zero::Backend);
