//! How a run selects, isolates, counts and reports.

use std::{cell::Cell, fs, process::Command, time::Duration};

use polygemm_conformance::{Options, Status};

use crate::{
    complaints, filtered,
    mock::{self, Flaw},
    run, try_run, worker_command,
};

#[test]
fn a_sound_back_end_with_streams_and_graphs_passes() {
    let options = filtered(&[
        "runtime/ !threads",
        "refusal/",
        "pitfall/",
        "usage/ batch=37",
        "trivial/gemm type=f32",
        "random/ !cache",
    ]);
    let report = run(Flaw::Sound, &Options { max_work: Some(1 << 18), ..options });
    assert!(
        report.success && report.unsupported == 0 && report.passed > 300,
        "{} passed\n{}",
        report.passed,
        complaints(&report)
    );
    assert!(report.not_run > 0 && report.passed + report.not_run == report.cases.len());
}

#[test]
fn the_quick_tier_has_at_least_2000_cases_and_shards_divide_them() {
    let names = |shard| {
        let report = run(Flaw::Sound, &Options { shard, max_work: Some(0), ..Options::default() });
        report.cases.into_iter().map(|case| case.name).collect::<Vec<_>>()
    };
    let (mut whole, mut parts) = (names(None), [names(Some([1, 2])), names(Some([2, 2]))].concat());
    whole.sort();
    parts.sort();
    assert!(whole.len() >= 2000 && whole == parts);
    assert!(try_run(Flaw::Sound, &Options { shard: Some([3, 2]), ..Options::default() }).is_err());
}

#[test]
fn a_device_that_admits_one_process_is_tested_by_that_one() {
    let started = Cell::new(0);
    let worker =
        || if started.replace(started.get() + 1) == 0 { worker_command(Flaw::Sound) } else { Command::new("false") };
    let options = Options { jobs: 3.try_into().ok(), max_work: Some(1 << 16), ..filtered(&["random/gemm"]) };
    let report = polygemm_conformance::run(&options, &worker, &mut ()).unwrap();
    assert!(report.success && started.get() > 1, "{} workers\n{}", started.get(), complaints(&report));
}

#[test]
fn cases_too_large_for_the_device_are_not_run() {
    let cases = [
        "large/an output of 4.3 GB",
        "large/an operand past 4 GiB of a buffer",
        "cache/keys above 32 bits",
        "gemm batch=2 input=stride200000000",
        "gemm batch=2 left=f32,stride200000000",
        "bsr m=2 k=2 keep=100 a=stride200000000",
        "lookup n=2 keys=skip200000000",
    ];
    let report = run(Flaw::HasLittleMemory, &Options { cases: cases.map(String::from).into(), ..Options::default() });
    assert_eq!(report.not_run, cases.len());
    assert!(report.cases.iter().all(|case| case.reason.as_ref().unwrap().contains("half of the device's memory")));
}

#[test]
fn a_run_of_fewer_variants_is_not_whole() {
    for (variants, whole) in [(None, true), (Some(0), false), (Some(100_000), true)] {
        let options = Options { variants, deadline: Some(Duration::ZERO), ..Options::default() };
        assert_eq!(run(Flaw::Sound, &options).whole, whole, "{variants:?}");
    }
}

#[test]
fn a_run_of_nothing_fails() {
    let no_kernel = Options { kernels: vec!["no such kernel".into()], ..filtered(&["pitfall/"]) };
    for options in [filtered(&["no such case"]), no_kernel] {
        let report = run(Flaw::Sound, &options);
        assert!(!report.success && report.cases.is_empty() && report.problems == ["no case ran"]);
    }
}

#[test]
fn a_run_that_meets_its_deadline_fails() {
    let report = run(Flaw::Sound, &Options { deadline: Some(Duration::ZERO), ..filtered(&["pitfall/"]) });
    assert!(!report.success && report.not_run == report.cases.len() && complaints(&report).contains("ended before"));
}

#[test]
fn a_kernel_that_keeps_crashing_is_given_up_and_the_others_go_on() {
    let report =
        run(Flaw::Crashes, &Options { kernels: vec!["dense".into()], ..filtered(&["trivial/gemm type=f32 m=33"]) });
    assert_eq!((report.failed, report.not_run, report.problems.len()), (2, 3, 0), "{}", complaints(&report));
    assert_eq!(report.kernels["dense:flawed=0"].passed, 5);
}

#[test]
fn a_crash_that_does_not_repeat_still_fails_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let worker = || {
        let mut command = crate::worker_command(Flaw::CrashesOnce);
        command.env(mock::queues::CRASH_MARKER, folder.path().join("crashed"));
        command
    };
    let options = Options { jobs: 4.try_into().ok(), ..filtered(&["trivial/gemm type=f32"]) };
    let report = polygemm_conformance::run(&options, &worker, &mut ()).unwrap();
    assert!(!report.success && complaints(&report).contains("it crashed") && report.not_run == 0);
}

#[test]
fn a_failure_is_shrunk_and_its_command_reproduces_it() {
    let case = "gemm type=f16 m=37 n=257 k=19 a=t,pad3 input=samerow act=relu";
    let report = run(Flaw::SkipsEdgeColumn, &Options { cases: vec![case.into()], ..Options::default() });
    let [failure] = &report.cases[0].failures[..] else { panic!("{}", complaints(&report)) };
    assert_eq!(
        failure.command,
        format!("POLYGEMM_BACKEND='mock:0' polygemm conform --case '{case}' --kernel 'dense:flawed=1'")
    );
    assert!(failure.shrunk.as_ref().unwrap()[1].contains("--case 'gemm' "), "{:?}", failure.shrunk);

    let again = Options { cases: vec![case.into()], kernels: vec![failure.kernel.clone()], ..Options::default() };
    assert_eq!(complaints(&run(Flaw::SkipsEdgeColumn, &again)), complaints(&report));
}

#[test]
fn known_failures_pass_and_an_unexpected_pass_fails() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("known.txt");
    let outcome = |flaw, list: &str| {
        fs::write(&path, list).unwrap();
        let report = run(flaw, &Options { known_failures: Some(path.clone()), ..filtered(&["pitfall/ ignores"]) });
        (report.success, report.cases[0].status)
    };
    let case = "pitfall/a zero beta ignores NaN";
    assert_eq!(
        outcome(Flaw::ReadsOldOutput, &format!("\u{feff}# ours\r\n\r\n{case}\r\n")),
        (true, Status::KnownFailure)
    );
    assert_eq!(outcome(Flaw::ReadsOldOutput, &format!("{case} @ dense")), (true, Status::KnownFailure));
    assert_eq!(outcome(Flaw::ReadsOldOutput, &format!("{case} @ dense:flawed=0")), (false, Status::Failed));
    assert_eq!(outcome(Flaw::Sound, &format!("{case} @ dense:flawed=1")), (false, Status::Failed));
}

#[test]
fn a_bad_description_is_refused_by_name() {
    let bad = [
        ("gemm m=x", "\"x\""),
        ("gemm a=diagonal", "diagonal"),
        ("gemm mm=3", "mm"),
        ("gemm m=99999 n=99999", "limit"),
        ("conv", "conv"),
    ];
    for (text, named) in bad {
        let error = try_run(Flaw::Sound, &Options { cases: vec![text.into()], ..Options::default() }).unwrap_err();
        assert!(error.to_string().contains(named), "{text}: {error}");
    }
}
