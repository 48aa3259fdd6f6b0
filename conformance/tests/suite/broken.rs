//! Proof that the suite can fail: each broken back end is caught by the suite's own cases, in the right kernel.

use std::time::Duration;

use polygemm_conformance::{Options, Report, Status};

use crate::{complaints, filtered, mock::Flaw, run};

/// Runs the cases that a filter keeps, which only saves time, and requires a failure whose text holds `message`.
fn caught(flaw: Flaw, filter: &str, message: &str) -> Report {
    let full = filter.starts_with("large/");
    let timeout = (flaw == Flaw::Hangs).then_some(Duration::from_secs(3));
    let report = run(flaw, &Options { full, timeout, ..filtered(&[filter]) });
    let complaints = complaints(&report);
    assert!(
        !report.success && complaints.contains(message),
        "{flaw:?} gave {} cases and:\n{complaints}",
        report.cases.len()
    );
    report
}

macro_rules! flawed_kernels {
    ($($test:ident: $flaw:ident, $filter:literal, $message:literal;)*) => {$(
        #[test]
        fn $test() {
            let report = caught(Flaw::$flaw, $filter, $message);
            // The sound kernel beside it is the control.
            for (kernel, counts) in &report.kernels {
                assert_eq!(counts.failed > 0, kernel.ends_with("flawed=1"), "{kernel}:\n{}", complaints(&report));
            }
        }
    )*};
}

flawed_kernels! {
    reading_the_old_output: ReadsOldOutput, "pitfall/ ignores", "out[0, 0] is NaN (as before the call), expected 19.0";
    one_dropped_term_of_a_long_sum: DropsOneTerm, "values/ type=bf16 m=40 data=seesaw !:", "elements are wrong";
    an_unwritten_edge: SkipsEdgeColumn, "sweep/gemm type=bf16 n=129", "out[0, 128] is NaN (as before the call)";
    tf32: UsesTf32, "values/ type=f32 batch=37 data=pick-a", "elements are wrong";
    a_partial_sum_in_16_bits: HalvesPartialSums, "values/ type=bf16 m=40 data=seesaw !:", "elements are wrong";
    sums_that_truncate: TruncatesSums, "values/ type=f32 m=131 data=positive", "root-mean-square error";
    f64_summed_in_f32: SumsF64InF32, "values/ type=f64 batch=37 data=normal", "elements are wrong";
    rounding_before_the_bias: RoundsTwice, "epilogue/gemm type=bf16 batch=2 data=counts input=samerow !: !act", "elements are wrong";
    subnormals_of_the_wrong_sign: NegatesSubnormals, "values/ type=bf16 batch=37 data=tiniest", "elements are wrong";
    saturating_pairs_of_i8: SaturatesPairs, "values/ i8:i32 batch=37 extremes", "elements are wrong";
    a_relu_that_drops_nan: ReluDropsNan, "epilogue/gemm type=f32 data=special act=relu", "is 0.0, expected NaN";
    the_wrong_gelu: SwapsGelus, "epilogue/gemm type=f16 batch=37 act=gelu !tanh !:", "elements are wrong";
    a_write_between_rows: WritesPastRow, "reach/gemm type=f32 m=7 !m=70 b=aligned", "memory outside `out` was written, 136 elements";
    a_write_to_an_operand: WritesToA, "pitfall/a negative stride", "`a` is only to be read";
    a_read_past_the_end: ReadsPastEnd, "pitfall/gemm type=f64", "it crashed (signal";
    assumed_alignment: AssumesAlignment, "pitfall/gemm type=bf16 a=off1", "expected 129.0";
    bits_that_change_between_runs: Wanders, "values/ type=f32 batch=37 data=normal b=aligned !tf32", "a second run gave other bits";
    offsets_of_32_bits: WrapsOffsets, "large/gemm type=f32 batch=3 a=aligned,stride", "out[1, 0, 0]";
    a_batch_capped_by_the_grid: CapsBatch, "large/gemm batch=65537 k=1", "out[65535, 0, 0] is NaN";
    pointer_arrays_read_wrongly: AssumesEvenLists, "batch/gemm type=f32 m=8 lists batch=33", "elements are wrong";
    absent_blocks_as_zeros: MultipliesAbsentBlocks, "values/bsr type=f64 n=8 data=special", "is NaN, expected";
    repeated_columns_skipped: SkipsRepeatedColumns, "pitfall/repeated", "out[2, 0] is 5.0, expected 22.0";
    a_pruned_key_that_hits: MatchesEmptyWay, "pitfall/a pruned", "is 33, expected -1";
    the_last_of_two_ways: TakesLastWay, "reach/lookup type=i64 ways=32", "for key";
    keys_compared_in_32_bits: ComparesHalfKeys, "reach/lookup type=i64 ways=32", "for key";
    a_warp_of_ways: ReadsWholeWarp, "pitfall/one way", "expected -1 for key 7";
    a_limit_that_is_ignored: IgnoresLimit, "values/lookup type=i64 ways=32 limit=33", "out[0, 33]";
    a_crash: Crashes, "pitfall/a shared", "it crashed (signal";
    a_hang: Hangs, "pitfall/ ignores", "it hung";
    a_panic: Panics, "pitfall/a shared", "an assertion of the back end's failed";
    a_lost_device: LosesDevice, "pitfall/a shared", "the device was lost";
    a_refusal_after_accepting: RefusesAtLaunch, "pitfall/a shared", "on second thoughts";
}

#[test]
fn subnormals_may_be_flushed() {
    let report = run(Flaw::FlushesSubnormals, &filtered(&["values/ type=bf16 batch=37 data=tiniest"]));
    assert!(report.success, "{}", complaints(&report));
}

#[test]
fn a_step_that_comes_in_one_round_reaches_both_its_kernels() {
    let cases = (0..16).map(|seed| format!("cache rounds=0 seed={seed}")).collect();
    let report = run(Flaw::ExportsZeros, &Options { cases, ..Options::default() });
    let [sound, flawed] = ["export:flawed=0", "export:flawed=1"].map(|kernel| report.kernels[kernel]);
    assert!(sound.passed > 0 && sound.failed == 0 && flawed.passed == 0 && flawed.failed > 0, "{:?}", report.kernels);
}

#[test]
fn a_broken_prefetch_is_not_blamed_on_the_lookup() {
    for flaw in [Flaw::SkipsPrefetch, Flaw::CrashesInPrefetch] {
        let report = run(flaw, &Options { cases: vec!["cache sets=3".into()], ..Options::default() });
        assert_eq!(report.failed, 1);
        for failure in &report.cases[0].failures {
            let forced = format!("--kernel '{}'", failure.forced.as_ref().unwrap());
            assert!(failure.kernel.starts_with("prefetch") && failure.command.ends_with(&forced), "{failure:?}");
        }
        assert!(report.kernels.values().all(|counts| counts.passed == 0), "{:?}", report.kernels);
    }
}

#[test]
fn waits_that_do_nothing() {
    let report = caught(Flaw::IgnoresEvents, "runtime/ another stream", "what another stream wrote");
    assert_eq!((report.failed, report.passed), (2, 0));
    caught(Flaw::IgnoresEvents, "runtime/events", "waited for an event");
}

#[test]
fn a_free_that_does_not_wait() {
    caught(Flaw::FreesAtOnce, "runtime/ dropped", "whose source and stream were dropped");
}

#[test]
fn a_capture_that_runs_its_work() {
    caught(Flaw::RunsDuringCapture, "usage/gemm type=f32 batch=37 graphs", "capturing the call ran it");
}

#[test]
fn a_crash_at_exit() {
    assert_eq!(caught(Flaw::CrashesAtExit, "pitfall/a shared", "while it closed the device").passed, 2);
}

#[test]
fn a_back_end_that_declines_everything() {
    let report = caught(Flaw::DeclinesEverything, "pitfall/a shared", "no case ran");
    assert!(report.unsupported == 2 && report.cases.iter().all(|case| case.status == Status::Unsupported));
}

#[test]
fn a_kernel_that_no_case_reaches() {
    let report = run(Flaw::HasUnreachableFamily, &Options { small: true, ..Options::default() });
    assert_eq!(complaints(&report), "no case reached the kernel family unreachable\n");
    assert!(!report.success);
    assert_eq!(report.kernels.values().map(|counts| counts.passed).collect::<Vec<_>>(), [1; 6]);
}

#[test]
fn a_kernel_that_is_offered_and_never_runs() {
    let report = run(Flaw::NeverPrepares, &Options { small: true, ..Options::default() });
    assert!(!report.success && complaints(&report).contains("the kernel dense:flawed=1 declined every case"));
    assert!(report.kernels["dense:flawed=1"].declined > 10);
}
