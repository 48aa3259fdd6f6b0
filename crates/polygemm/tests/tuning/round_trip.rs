//! Recording an application's problems, tuning the recording, and running again: on the CPU, for every op.
#![cfg(feature = "cpu")]

use std::time::Duration;

use polygemm::{
    Activation, BatchedGemm, Bsr, BsrAddmm, CacheLookup, Call, DType, Device, MatList, MatListMut, MatMut, MatRef,
    Math, Stream,
    tune::{self, Mode, Settings},
    workload::{self, Case},
};

/// A CPU device whose settings no other test shares.
pub fn cpu() -> Device {
    // SAFETY: this is the back end that polygemm links in.
    unsafe { Device::from_backend::<polygemm_cpu::Cpu>(0) }.unwrap()
}

const ROOM: usize = 1 << 16;

/// The offset and the strides of a view in [`ROOM`] elements: its axes in any order, maybe padded or reversed.
fn any_layout(random: &mut fastrand::Rng, shape: [usize; 4], is_read: bool) -> (usize, [isize; 4]) {
    let (mut order, mut strides, mut step) = ([3, 2, 1, 0], [0; 4], 1);
    let shuffled = [1, 2, 2, 4][random.usize(..4)];
    random.shuffle(&mut order[..shuffled]);
    for axis in order {
        step += isize::from(random.u8(..8) == 0);
        strides[axis] = step * [1, 1, 1, 1, 1, 1, -1, isize::from(!is_read)][random.usize(..8)];
        step *= shape[axis].max(1) as isize;
    }
    (ROOM / 2 + random.usize(..2) * random.usize(..4), strides)
}

/// Calls of every op, the same ones each time. Returns their plans' explanations.
fn application(stream: &Stream) -> Vec<String> {
    let (mut random, data, mut room) = (fastrand::Rng::with_seed(4), vec![0u64; ROOM], vec![0u64; ROOM]);
    let (random, mut plans) = (&mut random, Vec::new());
    for round in 0..400 {
        let dtype = [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I8][random.usize(..5)];
        let out_type = dtype.outputs()[random.usize(..dtype.outputs().len())];
        let [outer, inner, mut m, n, mut k] = [2, 3, 4, 4, 4].map(|most| random.usize(1..=most));
        let is_sparse = round % 4 == 0 && dtype == DType::F32;
        (m, k) = if is_sparse { (2 * m, 3 * k) } else { (m, k - usize::from(round % 16 == 1)) };
        let source = |random: &mut _, dtype, shape| {
            let (offset, strides) = any_layout(random, shape, true);
            MatRef::typed(dtype, &data, offset, shape, strides).unwrap()
        };
        let (a, b) = (source(random, dtype, [outer, inner, m, k]), source(random, dtype, [outer, inner, k, n]));
        let (offset, strides) = any_layout(random, [outer, inner, m, n], false);
        let out = MatMut::typed(out_type, &mut room, offset, [outer, inner, m, n], strides).unwrap();
        let plan = if is_sparse {
            let dense: Vec<_> = (0..m * k).map(|place| f32::from(place == 0 || random.u8(..8) == 0)).collect();
            let bsr = Bsr::from_dense(stream, [m, k], [2, 3], &dense).unwrap();
            let b = MatRef::strided(bytemuck::cast_slice::<_, f32>(&data), ROOM / 2, b.shape(), b.strides()).unwrap();
            BsrAddmm::new(&bsr, b, out).input(1.0, source(random, out_type, [1, 1, m, 1])).plan(stream)
        } else {
            let mut call = BatchedGemm::strided(a, b, out).math([Math::Full, Math::Tf32][random.usize(..2)]);
            call = match random.u8(..6) {
                0 => call.accumulate(2.0),
                1 => call.input(1.0, source(random, out_type, [1, 1, 1, n])).activation(Activation::Relu),
                2 => call.input(1.0, source(random, out_type, [outer, inner, m, n])),
                3 if out_type != DType::I32 => call.left_alpha(source(random, DType::F32, [outer, inner, m, 1])),
                4 if out_type != DType::I32 => {
                    call.right_alpha(source(random, out_type, [1, 1, 1, n])).activation(Activation::Gelu)
                }
                _ => call,
            };
            call.plan(stream)
        };
        plans.push(plan.unwrap().explain());
    }

    let (floats, mut outputs) = ([0f32; 64], [0f32; 64]);
    let list = MatList::new(stream, (0..3).map(|at| MatRef::strided(&floats, at, [4, 4], [1, 5]).unwrap())).unwrap();
    let outputs = outputs.chunks_mut(16).take(3).map(|out| MatMut::new(out, [4, 4]).unwrap());
    let mut outputs = MatListMut::new(stream, outputs).unwrap();
    plans.push(BatchedGemm::lists(&list, &list, &mut outputs).accumulate(1.0).plan(stream).unwrap().explain());
    let lookups = [(DType::I64, 100, 1, [8, 1]), (DType::I32, 3, 2, [1, 16]), (DType::I64, 1, 1, [9, 1])];
    for (key_type, count, stride, tag_strides) in lookups {
        let keys = MatRef::typed(key_type, &data, 0, [count], [stride]).unwrap();
        let tags = MatRef::typed(DType::I64, &data, 1, [16, 8], tag_strides).unwrap();
        let out = MatMut::typed(DType::I32, &mut room, 0, [count], [stride]).unwrap();
        plans.push(CacheLookup::new(keys, tags, out).plan(stream).unwrap().explain());
    }
    plans
}

#[test]
fn every_recorded_problem_is_a_hit_after_tuning() {
    let folder = tempfile::tempdir().unwrap();
    let (results, recording) = (Some(folder.path().join("results")), folder.path().join("recording.csv"));
    let start = |mode, record| {
        let device = cpu();
        device.set_tuning(Settings { mode, budget: Duration::ZERO, results: results.clone(), record });
        device.stream()
    };
    application(&start(Mode::Off, Some(recording.clone())));
    let rows = workload::read(&recording).unwrap();
    application(&start(Mode::Use, Some(recording.clone())));
    assert_eq!(workload::read(&recording).unwrap(), rows, "a second run adds nothing");

    let stream = start(Mode::Use, None);
    let cases: Vec<_> = rows.iter().map(|row| Case::new(&stream, row.problem).unwrap()).collect();
    tune::tune(&cases, |index, outcome| assert_eq!(outcome.unwrap().wrong, [], "{}", rows[index].problem)).unwrap();

    let stream = start(Mode::Use, None);
    let missed: Vec<_> =
        application(&stream).into_iter().filter(|plan| !plan.contains("tuned for this problem")).collect();
    assert!(missed.is_empty(), "{missed:#?}");
    assert_eq!(stream.device().tuning_stats().misses, 0);
}

#[test]
fn recording_spares_a_file_of_another_kind() {
    let (folder, device) = (tempfile::tempdir().unwrap(), cpu());
    let path = folder.path().join("mine.csv");
    std::fs::write(&path, "m;n;k;layout;in\n1;2;3;nn;f32\n").unwrap();
    device.set_tuning(Settings { mode: Mode::Off, record: Some(path.clone()), ..device.tuning() });
    crate::run_ab(&device);
    assert_eq!(workload::read(&path).unwrap().len(), 1);
    assert!(device.tuning_stats().warning.unwrap().contains("not a recording"));
}
