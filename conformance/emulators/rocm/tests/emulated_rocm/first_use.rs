//! The first-use check keeps a wrong kernel from the user.

use polygemm::{
    Bsr, BsrAddmm, CacheConfig, CacheLookup, Call, Device, EmbeddingCache, MatMut, MatRef, Policy, Result, f16,
};

use crate::{DEVICE, FAULT, isolated, matrix_and_square, passes, square};

fn prefetch(config: CacheConfig) -> Result<()> {
    let stream = Device::open("rocm")?.stream();
    let (mut table, keys) = (stream.pinned::<f16>(1000 * 3)?, stream.upload(&[7i64, 900])?);
    let mut cache = EmbeddingCache::new(&stream, MatMut::new(&mut table, [1000, 3])?, config)?;
    cache.prefetch(MatRef::new(&keys, [2])?).run(&stream)?;
    assert_eq!(cache.stats(&stream)?.loads, 2);
    Ok(())
}

fn sparse_square() -> Result<String> {
    let (stream, [matrix, expected]) = (Device::open("rocm")?.stream(), matrix_and_square::<f16>(64));
    let (sparse, dense) = (Bsr::from_dense(&stream, [64, 64], [32, 32], &matrix)?, stream.upload(&matrix)?);
    let mut out = stream.zeros::<f16>(64 * 64)?;
    let mut call = BsrAddmm::new(&sparse, MatRef::new(&dense, [64, 64])?, MatMut::new(&mut out, [64, 64])?);
    let plan = call.plan(&stream)?;
    call.run(&stream)?;
    assert!(stream.download(&out)? == expected, "{plan} gave a wrong result");
    Ok(plan.kernel().into())
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn sound_kernels_of_every_op_are_checked_once() {
    let cache = tempfile::tempdir().unwrap();
    let [first, second] = [(); 2].map(|()| {
        isolated(cache.path(), &[(DEVICE, "gfx1100")], || {
            let stream = Device::open("rocm")?.stream();
            assert!(square::<f16>(&stream, 1)?.starts_with("wmma:") && sparse_square()?.starts_with("wmma-bsr:"));
            assert_eq!(square::<f64>(&stream, 3)?, "rocblas");
            let (keys, tags, mut out) = (stream.upload(&[5i64])?, stream.upload(&[4i64, 5])?, stream.zeros::<i32>(1)?);
            CacheLookup::new(MatRef::new(&keys, [1])?, MatRef::new(&tags, [1, 2])?, MatMut::new(&mut out, [1])?)
                .run(&stream)?;
            assert_eq!(stream.download(&out)?, [1]);
            for (ways, policy) in [(1, Policy::Lru), (32, Policy::Lfu), (128, Policy::Lru)] {
                prefetch(CacheConfig::new(64).ways(ways).policy(policy))?;
            }
            Ok(())
        })
    });
    assert!(first.status.success() && second.status.success(), "{}{}", first.said, second.said);
    for family in ["wmma:", "wmma-bsr:", "rocblas:", "portable-lookup", "portable-cache"] {
        assert!(first.said.contains(&format!("checked {family}")), "{family} was not checked:\n{}", first.said);
    }
    assert!(!second.said.contains("checked "), "{}", second.said);
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn a_wrong_matrix_kernel_gives_way_to_the_next() {
    for (device, fault) in [("gfx1201", "lanes"), ("gfx942", "barrier")] {
        let said = passes(&[(DEVICE, device), (FAULT, fault)], || {
            // One row would not show a wrong layout, so the check must not depend on the user's sizes.
            assert_eq!(square::<f16>(&Device::open("rocm")?.stream(), 1)?, "rocblas");
            assert!(sparse_square()?.starts_with("portable-bsr:"));
            Ok(())
        });
        assert!(said.contains("ma-bsr cannot be used, so a slower kernel runs"), "{said}");
    }
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn a_wrong_call_of_rocblas_gives_way_to_the_next() {
    let said = passes(&[(FAULT, "rocblas")], || {
        assert!(square::<f32>(&Device::open("rocm")?.stream(), 256)?.starts_with("portable:"));
        Ok(())
    });
    assert!(said.contains("rocblas cannot be used, so a slower kernel runs: it failed its check"), "{said}");
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn a_wrong_kernel_without_a_successor_is_an_error() {
    passes(&[(FAULT, "atomics")], || {
        let error = prefetch(CacheConfig::new(4)).unwrap_err().to_string();
        assert!(error.contains("failed its check"), "{error}");
        Ok(())
    });
}
