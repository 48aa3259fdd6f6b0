//! Gemm, BatchedGemm, BsrAddmm and CacheLookup on NVIDIA, AMD, Intel and the CPU, behind one API.
//!
//! ```
//! use polygemm::{Call, Device, Gemm, MatMut, MatRef};
//!
//! let stream = Device::from_env()?.stream();
//! let a = stream.upload(&[1.0f32, 2.0, 3.0, 4.0])?;
//! let b = stream.upload(&[5.0f32, 6.0, 7.0, 8.0])?;
//! let mut out = stream.zeros::<f32>(4)?;
//! Gemm::new(MatRef::new(&a, [2, 2])?, MatRef::new(&b, [2, 2])?, MatMut::new(&mut out, [2, 2])?).run(&stream)?;
//! assert_eq!(stream.download(&out)?, [19.0, 22.0, 43.0, 50.0]);
//! # Ok::<(), polygemm::Error>(())
//! ```
//!
//! A [`Device`] gives [`Stream`]s, which make [`Buffer`]s. [`MatRef`] and [`MatMut`] are strided views of a buffer or,
//! on the CPU, of a plain slice. An op is built from views, and then run or planned through [`Call`].

mod cache;
mod call;
mod ops;
mod plan;
mod runtime;
mod select;
pub mod tune;
mod view;
pub mod workload;

pub use cache::{CacheCall, CacheConfig, EmbeddingCache};
pub use call::Call;
pub use ops::{
    bsr::{Bsr, BsrAddmm},
    gemm::{BatchedGemm, Gemm},
    list::{ListDescription, MatList, MatListMut},
    lookup::CacheLookup,
    pattern::{BsrPattern, Index},
    product::Product,
    weights::Weights,
};
pub use plan::Plan;
/// The plug-in interface, for those who write a back end.
pub use polygemm_core as backend;
pub use polygemm_core::{
    DType, Element, Error, Handle, Result, Status, bf16, f16,
    ops::{
        Activation, Math, OpId,
        cache::{CacheStats, Policy, Pooling},
    },
    with_element,
};
pub use runtime::{
    buffer::Buffer,
    device::Device,
    discovery::{BackendReport, backends},
    event::Event,
    graph::Graph,
    stream::Stream,
};
pub use view::{Dyn, MatMut, MatRef, Storage, StorageMut, View};

/// The examples in the manual run as tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../../../README.md"), include_str!("../../../docs/rust.md"))]
struct Manual;
