//! What wins, what may not, and what tuning must leave alone.

use std::time::Duration;

use polygemm::{
    Call, Device, Gemm, MatMut, MatRef, Math,
    tune::{self, Mode, Outcome, Settings},
};

use crate::{
    AB,
    mock::{
        Mock,
        Quirk::{self, *},
    },
    product, run_ab, square, with_tuning,
};

const SLOW_AND_FAST: [(&str, f64, Quirk); 2] = [("slow", 500.0, Sound), ("fast", 300.0, Sound)];

fn tuning(mock: &Mock) -> Device {
    with_tuning(mock.device(0), Mode::On, None)
}

fn tune_one(device: &Device, shape: [usize; 3]) -> Outcome {
    let mut outcomes = Vec::new();
    tune::tune(&[product(device, shape)], |_, outcome| outcomes.push(outcome.unwrap())).unwrap();
    outcomes.remove(0)
}

#[test]
fn each_mode_does_what_it_says() {
    let (mock, folder) = (Mock::new(&SLOW_AND_FAST), tempfile::tempdir().unwrap());
    let (device, file) = (mock.device(0), folder.path().join("results"));
    let kernel_under = |mode| run_ab(&with_tuning(device.clone(), mode, Some(&file)));
    assert_eq!(kernel_under(Mode::Use), "mock:slow");
    assert_eq!((mock.world().descriptions, file.exists()), (0, false), "no library is loaded without results");
    assert_eq!(kernel_under(Mode::On), "mock:fast");
    assert_eq!(kernel_under(Mode::Off), "mock:slow");
    assert_eq!(kernel_under(Mode::Use), "mock:fast");
    assert_eq!(" ON ".parse(), Ok(Mode::On));
    assert!("1".parse::<Mode>().unwrap_err().to_string().contains("use, on, off"));
}

#[test]
fn timing_runs_leave_the_callers_output_alone() {
    let mock = Mock::new(&SLOW_AND_FAST);
    let stream = tuning(&mock).stream();
    let [a, b, mut c] = [[1.0f32, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0], [1.0; 4]].map(|it| stream.upload(&it).unwrap());
    Gemm::new(square(&a), square(&b), MatMut::new(&mut c, [2, 2]).unwrap()).accumulate(1.0).run(&stream).unwrap();
    assert_eq!(stream.download(&c).unwrap(), [20.0, 23.0, 44.0, 51.0]);
    assert_eq!(mock.world().launches.last().unwrap(), "fast");
}

#[test]
fn a_wrong_kernel_never_wins() {
    let kernels =
        [("slow", 500.0, Sound), ("edge", 9.0, Wrong), ("beta", 9.0, ReadsOutput), ("tf32", 9.0, RoundsUnasked)];
    let outcome = tune_one(&tuning(&Mock::new(&kernels)), [16, 16, 64]);
    assert_eq!(outcome.kernel, "mock:slow");
    assert_eq!(
        outcome.wrong.iter().map(|(kernel, _)| kernel).collect::<Vec<_>>(),
        ["mock:edge", "mock:beta", "mock:tf32"]
    );
    assert!(outcome.wrong[0].1.contains("rows: [15]"), "{}", outcome.wrong[0].1);
}

#[test]
fn a_wrong_default_is_replaced_with_a_warning() {
    let device = tuning(&Mock::new(&[("edge", 9.0, Wrong), ("slow", 500.0, Sound)]));
    assert_eq!(run_ab(&device), "mock:slow");
    assert!(device.tuning_stats().warning.unwrap().contains("mock:edge gave a wrong result"));
}

#[test]
fn a_gain_within_the_noise_does_not_count() {
    for rival in [("rival", 495.0, Sound), ("rival", 470.0, Noisy)] {
        let outcome = tune_one(&tuning(&Mock::new(&[("default", 500.0, Sound), rival])), [2, 2, 2]);
        assert_eq!((outcome.kernel.as_str(), outcome.tried), ("mock:default", 2), "{rival:?}");
    }
}

#[test]
fn descent_finds_the_best_of_a_large_space() {
    let mock = Mock::new(&[]);
    for [x, y, z] in (0..512).map(|index| [index / 64, index / 8 % 8, index % 8]) {
        let distance: i32 = [x - 6, y - 5, z - 2].into_iter().map(i32::abs).sum();
        mock.world().kernels.push((format!("x={x},y={y},z={z}"), 500.0 + 60.0 * f64::from(distance), Sound));
    }
    let outcome = tune_one(&tuning(&mock), [2, 2, 2]);
    assert_eq!((outcome.kernel.as_str(), outcome.micros.round()), ("mock:x=6,y=5,z=2", 500.0));
    assert!(outcome.tried < 128, "{outcome:?}");
}

#[test]
fn a_result_is_not_replayed_on_another_problem() {
    let mock = Mock::new(&[("plain", 500.0, Sound), ("picky", 300.0, Picky)]);
    let stream = tuning(&mock).stream();
    let (ones, mut out) = (stream.upload(&[1.0f32; 65 * 64]).unwrap(), stream.zeros::<f32>(64 * 64).unwrap());
    let calls = [
        (0, 64, Math::Tf32, "picky"),
        (0, 65, Math::Tf32, "plain"),
        (1, 64, Math::Tf32, "plain"),
        (0, 64, Math::Full, "plain"),
    ];
    for (offset, leading, math, kernel) in calls {
        let view = |offset, leading| MatRef::strided(&ones, offset, [64, 64], [leading, 1]).unwrap();
        stream.fill(&mut out, 0).unwrap();
        Gemm::new(view(offset, leading), view(0, 64), MatMut::new(&mut out, [64, 64]).unwrap())
            .math(math)
            .run(&stream)
            .unwrap();
        assert_eq!(mock.world().launches.last().unwrap(), kernel);
        assert_eq!(stream.download(&out).unwrap(), [64.0; 64 * 64]);
    }
    assert_eq!(stream.device().tuning_stats().tuned, 4);
}

#[test]
fn near_sizes_share_a_result() {
    let device = with_tuning(Mock::new(&SLOW_AND_FAST).device(0), Mode::Use, None);
    tune_one(&device, [100, 4, 4]);
    let kernel = |shape| product(&device, shape).plan().unwrap().kernel().to_owned();
    assert_eq!([[97, 4, 4], [112, 4, 4]].map(kernel), ["mock:fast"; 2]);
    assert_eq!([[96, 4, 4], [113, 4, 4], [100, 4, 8], [100, 8, 4]].map(kernel), ["mock:slow"; 4]);
}

#[test]
fn capture_runs_the_default_and_leaves_tuning_for_later() {
    let mock = Mock::new(&SLOW_AND_FAST);
    let (device, counts) = (tuning(&mock), || {
        let world = mock.world();
        (world.allocations, world.waits)
    });
    let stream = device.stream();
    let [a, b, mut c] = [[1.0f32, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0], [0.0; 4]].map(|it| stream.upload(&it).unwrap());
    let before = counts();
    let graph =
        device.capture(|stream| Gemm::new(square(&a), square(&b), MatMut::new(&mut c, [2, 2])?).run(stream)).unwrap();
    assert_eq!(counts(), before);
    assert_eq!(mock.world().launches, ["slow"]);
    for _ in 0..2 {
        stream.fill(&mut c, 0xff).unwrap();
        graph.launch(&stream).unwrap();
        assert_eq!(stream.download(&c).unwrap(), AB);
    }
    assert_eq!(run_ab(&device), "mock:fast");
}

#[test]
fn the_default_runs_when_every_other_candidate_fails() {
    let device =
        tuning(&Mock::new(&[("default", 500.0, Sound), ("a", 9.0, FailsToPrepare), ("b", 9.0, FailsToLaunch)]));
    assert_eq!(run_ab(&device), "mock:default");
    assert_eq!(device.tuning_stats().tuned, 1);
}

#[test]
fn tuning_is_skipped_without_memory_for_scratch() {
    let mock = Mock::new(&SLOW_AND_FAST);
    let stream = tuning(&mock).stream();
    let [a, b, mut c] = [[1.0f32, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0], [0.0; 4]].map(|it| stream.upload(&it).unwrap());
    mock.world().refuses_memory = true;
    Gemm::new(square(&a), square(&b), MatMut::new(&mut c, [2, 2]).unwrap()).run(&stream).unwrap();
    assert_eq!(stream.download(&c).unwrap(), AB);
    assert_eq!(mock.world().launches, ["slow"]);
}

#[test]
fn the_search_stops_within_one_candidate_of_its_budget() {
    for (budget, each) in [(50, 20), (100, 2)] {
        let mock = Mock::new(&[]);
        mock.world()
            .kernels
            .extend((0..100).map(|index| (format!("x={index}"), 1e3 * each as f64 - index as f64, Sleeps)));
        let device = tuning(&mock);
        device.set_tuning(Settings { budget: Duration::from_millis(budget), ..device.tuning() });
        let before = mock.world().clock;
        tune_one(&device, [2, 2, 2]);
        // A busy host makes sleeps longer, and so the calls fewer.
        assert!(mock.world().clock - before <= 1e3 * (budget + each) as f64);
    }
}

#[test]
fn threads_that_meet_one_problem_tune_it_once() {
    let device = tuning(&Mock::new(&SLOW_AND_FAST));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(product(&device, [2, 2, 2]).plan().unwrap().kernel(), "mock:fast"));
        }
    });
    assert_eq!(device.tuning_stats().tuned, 1);
}

#[cfg(feature = "cpu")]
#[test]
fn tall_products_are_right_after_tuning_on_the_cpu() {
    use polygemm::{Element, bf16};

    fn all_k<T: Element>([m, n, k]: [usize; 3]) {
        let device = crate::round_trip::cpu();
        device.set_tuning(Settings { mode: Mode::On, budget: Duration::from_millis(300), results: None, record: None });
        let (ones, mut out) = (vec![T::from_f64(1.0); m * k], vec![T::zeroed(); m * n]);
        let b = MatRef::new(&ones[..n * k], [n, k]).unwrap().transposed();
        Gemm::new(MatRef::new(&ones, [m, k]).unwrap(), b, MatMut::new(&mut out, [m, n]).unwrap())
            .run(&device.stream())
            .unwrap();
        assert!(out.iter().all(|element| *element == T::from_f64(k as f64)));
        assert_eq!(device.tuning_stats().warning, None);
    }
    all_k::<f32>([262_144, 64, 256]);
    all_k::<bf16>([7_200_000, 16, 12]);
}
