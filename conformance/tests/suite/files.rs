//! Case files, good and bad, and names that must stay text in the reports.

use std::{collections::HashMap, fs};

use polygemm::Result;
use polygemm_conformance::{Options, Report};
use safetensors::{Dtype, tensor::TensorView};

use crate::{
    complaints,
    mock::{DEVICE_NAME, Flaw},
    try_run,
};

/// A tensor's name, type, shape and values.
type Tensor = (&'static str, Dtype, Vec<usize>, Vec<i32>);

fn floats(name: &'static str, shape: &[usize], values: &[i32]) -> Tensor {
    (name, Dtype::F32, shape.into(), values.into())
}

fn integers(name: &'static str, shape: &[usize], values: &[i32]) -> Tensor {
    (name, Dtype::I64, shape.into(), values.into())
}

const GEMM: &str = r#"{"op": "gemm", "alpha": 1, "beta": 2, "transpose_a": false, "transpose_b": true}"#;
const BSR: &str = r#"{"op": "bsr_addmm", "alpha": 1, "beta": 0}"#;
const LOOKUP: &str = r#"{"op": "cache_lookup", "invalid_index": 2}"#;
const TRACE: &str = r#"{"op": "cache_trace", "policy": "lru", "sets": 2, "ways": 4}"#;

fn good(entry: &str) -> Vec<Tensor> {
    match entry {
        BSR => vec![
            integers("crow", &[3], &[0, 0, 2]),
            integers("col", &[2], &[0, 1]),
            floats("values", &[2, 2, 2], &[1, 2, 3, 4, 5, 6, 7, 8]),
            floats("dense", &[4, 1], &[1, 2, 3, 4]),
            floats("left_alpha", &[4, 1], &[1, 1, 1, 2]),
            floats("expected", &[4, 1], &[0, 0, 44, 128]),
        ],
        LOOKUP => vec![
            integers("keys", &[3], &[5, 7, 2]),
            integers("tags", &[4, 1], &[1, 5, 3, 2]),
            ("expected", Dtype::I32, vec![3], vec![1, -1, -1]),
        ],
        TRACE => vec![integers("keys", &[2, 2], &[1, 2, 1, 3]), integers("hits", &[2], &[0, 1])],
        _ => vec![
            floats("a", &[2, 2], &[1, 2, 3, 4]),
            floats("b", &[2, 2], &[5, 7, 6, 8]),
            floats("input", &[2, 2], &[1; 4]),
            floats("expected", &[2, 2], &[21, 24, 45, 52]),
        ],
    }
}

fn file(case: &str, entry: &str, tensors: &[Tensor]) -> Vec<u8> {
    let bytes = |(_, dtype, _, values): &Tensor| -> Vec<u8> {
        let element = |&value: &i32| match dtype {
            Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
            _ => i64::from(value).to_le_bytes()[..dtype.bitsize() / 8].to_vec(),
        };
        values.iter().flat_map(element).collect()
    };
    let data: Vec<_> = tensors.iter().map(bytes).collect();
    let views = tensors.iter().zip(&data).map(|((name, dtype, shape, _), data)| {
        (format!("{case}/{name}"), TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize(views, Some(HashMap::from([(case.into(), entry.into()), ("format".into(), "pt".into())])))
        .unwrap()
}

fn replay(flaw: Flaw, files: &[&[u8]]) -> Result<Report> {
    let folder = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..files.len()).map(|index| folder.path().join(format!("{index}.safetensors"))).collect();
    paths.iter().zip(files).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    try_run(flaw, &Options { files: paths, ..Options::default() })
}

fn refusal(bytes: &[u8]) -> String {
    replay(Flaw::Sound, &[bytes]).unwrap_err().to_string()
}

#[test]
fn each_case_counts_once_and_passes_only_if_every_kernel_does() {
    let files = [GEMM, BSR, LOOKUP].map(|entry| file("same name", entry, &good(entry)));
    let files = files.each_ref().map(Vec::as_slice);
    let report = replay(Flaw::Sound, &files).unwrap();
    assert!(report.success && report.passed == 3, "{}", complaints(&report));
    let report = replay(Flaw::ReadsOldOutput, &files).unwrap();
    assert_eq!((report.success, report.passed, report.failed), (false, 1, 2));
}

#[test]
fn a_trace_is_unsupported_without_a_cache() {
    let report = replay(Flaw::Sound, &[&file("trace", TRACE, &good(TRACE))]).unwrap();
    assert_eq!((report.unsupported, report.failed), (1, 0), "{}", complaints(&report));
}

#[test]
fn an_inconsistent_case_is_refused_with_its_name_and_tensor() {
    let changes = [
        (GEMM, floats("b", &[2, 3], &[0; 6])),
        (GEMM, floats("a", &[4], &[0; 4])),
        (GEMM, integers("b", &[2, 2], &[0; 4])),
        (GEMM, floats("expected", &[1, 4], &[0; 4])),
        (GEMM, floats("input", &[2], &[0; 2])),
        (GEMM, floats("inptu", &[2], &[0; 2])),
        (GEMM, ("a", Dtype::U8, vec![2, 2], vec![0; 4])),
        (GEMM, floats("a", &[0, 1 << 40], &[])),
        (BSR, integers("col", &[2], &[0, 2])),
        (BSR, integers("col", &[2], &[-1, 0])),
        (BSR, integers("col", &[1], &[0])),
        (BSR, integers("crow", &[3], &[0, 3, 2])),
        (BSR, integers("crow", &[0], &[])),
        (BSR, floats("values", &[2, 0, 2], &[])),
        (BSR, floats("left_alpha", &[3], &[1; 3])),
        (LOOKUP, integers("tags", &[1, 129], &[0; 129])),
        (LOOKUP, integers("tags", &[0, 4], &[])),
        (LOOKUP, integers("expected", &[3], &[0; 3])),
    ];
    for (entry, change) in changes {
        let (name, mut tensors) = (change.0, good(entry));
        tensors.retain(|tensor| tensor.0 != name);
        if !["input", "inptu", "left_alpha"].contains(&name) {
            assert!(refusal(&file("first", entry, &tensors)).contains(&format!("tensor `{name}`: it is missing")));
        }
        tensors.push(change);
        let error = refusal(&file("first", entry, &tensors));
        assert!(
            error.contains("0.safetensors: case \"first\"") && error.contains(&format!("tensor `{name}`")),
            "{error}"
        );
    }
    for (entry, named) in [("{", "EOF"), (r#"{"op": "conv"}"#, "conv"), (r#"{"op": "gemm", "alhpa": 2}"#, "alhpa")] {
        let error = refusal(&file("first", entry, &good(GEMM)));
        assert!(error.contains("case \"first\"") && error.contains(named), "{error}");
    }
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused() {
    let whole = file("first", BSR, &good(BSR));
    let data = 8 + u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize;
    for length in 0..whole.len() {
        let error = refusal(&whole[..length]);
        assert!(error.contains(if length < 8 { "too short" } else { "cut off" }), "{length}: {error}");
        assert!(length < data || error.contains("case \"first\": tensor `"), "{length}: {error}");
    }
}

#[test]
fn sizes_that_a_file_only_claims_are_refused_before_any_memory_is_taken() {
    assert!(refusal(&u64::MAX.to_le_bytes()).contains("above the limit"));
    let claims = [
        ("[4000000000, 4000000000]", "[0, 16]", "limit"),
        ("[2, 2]", "[0, 18446744073709551615]", "needs 16 bytes"),
        ("[2, 2]", "[16, 0]", "needs 16 bytes"),
        ("[4000, 4000]", "[0, 64000000]", "cut off"),
        ("[-1]", "[0, 16]", "-1"),
    ];
    for (shape, offsets, reason) in claims {
        let header = format!(
            r#"{{"__metadata__": {{"big": {GEMM:?}}}, "big/a": {{"dtype": "F32", "shape": {shape}, "data_offsets": {offsets}}}}}"#
        );
        let error = refusal(&[&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 16]].concat());
        assert!(error.contains("case \"big\": tensor `a`") && error.contains(reason), "{error}");
    }
}

/// A good file, in which the axes of one length have another, and a few digits, signs or bytes may be changed.
fn changed(rng: &mut fastrand::Rng) -> Vec<u8> {
    let entry = rng.choice([GEMM, BSR, LOOKUP, TRACE]).unwrap();
    let (mut tensors, [old, new]) = (good(entry), [rng.usize(..5), rng.usize(..5)]);
    for (_, _, shape, values) in &mut tensors {
        shape.iter_mut().filter(|len| **len == old).for_each(|len| *len = new);
        values.resize(shape.iter().product(), rng.i32(-1..3));
    }
    let mut bytes = file("first", entry, &tensors);
    let digits: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
    for _ in 0..rng.usize(..3) {
        let anywhere = (rng.usize(..bytes.len()), rng.u8(..));
        let (at, byte) =
            if rng.bool() { anywhere } else { (*rng.choice(&digits).unwrap(), *rng.choice(b"0129-").unwrap()) };
        bytes[at] = byte;
    }
    bytes
}

#[test]
fn a_changed_file_is_refused_or_runs_without_a_crash() {
    let (mut rng, mut ran) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..500 {
        match replay(Flaw::Sound, &[&changed(&mut rng)]) {
            Err(error) => assert!(error.to_string().contains("0.safetensors: "), "{round}: {error}"),
            Ok(report) => {
                let crashed = report.cases.iter().flat_map(|case| &case.failures).any(|failure| failure.crashed);
                assert!(!crashed, "{round}: {}", complaints(&report));
                ran += 1;
            }
        }
    }
    assert!((50..450).contains(&ran), "{ran}");
}

#[test]
fn names_stay_text_in_both_reports() {
    let name = "x\"/><testcase name='y'> &amp; \n $(true) ]]>";
    let report = replay(Flaw::ReadsOldOutput, &[&file(name, BSR, &good(BSR))]).unwrap();
    let json: serde_json::Value = serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap();
    assert_eq!(
        (&json["cases"][0]["name"], &json["device"]["name"], &json["failed"]),
        (&name.into(), &DEVICE_NAME.into(), &1.into())
    );

    let xml = report.junit();
    let document = roxmltree::Document::parse(&xml).unwrap();
    let tagged = |tag: &'static str| document.descendants().filter(move |node| node.has_tag_name(tag));
    assert_eq!(tagged("testcase").map(|case| case.attribute("name")).collect::<Vec<_>>(), [Some(name)]);
    assert!(tagged("failure").any(|failure| failure.attribute("message").unwrap().contains("is NaN")));
    let property =
        |key| tagged("property").find(|node| node.attribute("name") == Some(key)).unwrap().attribute("value").unwrap();
    assert_eq!(property("device"), DEVICE_NAME.replace('\u{1}', "\u{fffd}"));
    assert_eq!((property("driver"), property("ran_on")), ("mock 1.0", "hardware"));
}
