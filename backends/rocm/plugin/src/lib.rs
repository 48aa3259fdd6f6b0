//! The ROCm back end as a plug-in file.

polygemm_core::export_backend!(polygemm_rocm::Backend);
