//! The results file: damaged, stale, foreign, protected, and shared between processes.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use polygemm::tune::{self, Mode, Stats};

use crate::{
    damage::damaged,
    mock::{Mock, Quirk::Sound},
    product, run_ab, with_tuning,
};

fn mock() -> Mock {
    Mock::new(&[("slow", 500.0, Sound), ("fast", 300.0, Sound)])
}

/// A results file with an entry for each of the mock's two devices.
struct Fixture {
    _folder: tempfile::TempDir,
    path: PathBuf,
    text: String,
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new folder/tuning.tsv");
        for ordinal in [1, 0] {
            assert_eq!(run_ab(&with_tuning(mock().device(ordinal), Mode::On, Some(&path))), "mock:fast");
        }
        Self { text: fs::read_to_string(&path).unwrap(), path, _folder: folder }
    }

    fn run(&self, mock: &Mock, mode: Mode) -> (String, Stats) {
        let device = with_tuning(mock.device(0), mode, Some(&self.path));
        (run_ab(&device), device.tuning_stats())
    }

    /// Checks that the default runs, with a counted miss and a warning that holds `cause`.
    fn assert_falls_back(&self, mock: &Mock, cause: &str) {
        let (kernel, stats) = self.run(mock, Mode::Use);
        assert_eq!((kernel.as_str(), stats.hits, stats.misses), ("mock:slow", 0, 1));
        assert!(stats.warning.as_ref().is_some_and(|warning| warning.contains(cause)), "{stats:?}");
    }
}

fn entries(path: &Path) -> usize {
    fs::read_to_string(path).unwrap().lines().filter(|line| !line.starts_with('#')).count()
}

#[test]
fn an_unknown_kernel_gives_the_default() {
    let fixture = Fixture::new();
    fs::write(&fixture.path, fixture.text.replace("mock:fast", "mock:gone")).unwrap();
    fixture.assert_falls_back(&mock(), "mock:gone");
    assert_eq!(fixture.run(&mock(), Mode::On).0, "mock:fast");
    assert_eq!(entries(&fixture.path), 2);
}

#[test]
fn results_of_another_driver_or_default_are_kept_but_not_used() {
    let (fixture, upgraded) = (Fixture::new(), mock());
    upgraded.world().driver = "driver 2".into();
    fixture.assert_falls_back(&upgraded, "driver 1");
    fixture.run(&upgraded, Mode::On);
    assert!(fs::read_to_string(&fixture.path).unwrap().starts_with(&fixture.text));
    assert_eq!(entries(&fixture.path), 3);

    let rebuilt = Mock::new(&[("newer", 100.0, Sound), ("fast", 300.0, Sound)]);
    assert_eq!(fixture.run(&rebuilt, Mode::Use).0, "mock:newer");
}

#[test]
fn another_devices_results_load_no_library() {
    let (fixture, mock) = (Fixture::new(), mock());
    fs::write(&fixture.path, fixture.text.replace("mock first", "mock third")).unwrap();
    let (kernel, stats) = fixture.run(&mock, Mode::Use);
    assert_eq!((kernel.as_str(), stats.warning, mock.world().descriptions), ("mock:slow", None, 0));
}

#[test]
fn a_file_cut_at_any_byte_gives_the_right_result() {
    let fixture = Fixture::new();
    let last_field = fixture.text.rfind('\t').unwrap();
    for length in 0..=fixture.text.len() {
        let cut = &fixture.text[..length];
        fs::write(&fixture.path, cut).unwrap();
        let (kernel, stats) = fixture.run(&mock(), Mode::Use);
        assert_eq!(kernel, if length > last_field + 1 { "mock:fast" } else { "mock:slow" }, "{cut}");
        let last_line = cut.rsplit('\n').next().unwrap();
        if last_line.starts_with("mock") && last_line.matches('\t').count() < 8 {
            assert!(stats.warning.unwrap().contains("damaged"), "{cut}");
        }
    }
}

#[test]
fn damage_costs_only_its_own_lines_and_is_never_destroyed() {
    let fixture = Fixture::new();
    let (_, body) = fixture.text.split_once('\n').unwrap();
    fs::write(
        &fixture.path,
        [b"\xff\x00 not a header\n", body.replace('\n', "\r\n").as_bytes(), b"half a li"].concat(),
    )
    .unwrap();
    let (kernel, stats) = fixture.run(&mock(), Mode::Use);
    assert_eq!(kernel, "mock:fast");
    assert!(stats.warning.unwrap().contains("line 1"));

    product(&with_tuning(mock().device(0), Mode::On, Some(&fixture.path)), [3, 3, 3]).plan().unwrap();
    let saved = fs::read(&fixture.path).unwrap();
    for kept in [&b"\xff\x00 not a header\n"[..], b"half a li\n", b"mock second", b"m=3 n=3 k=3"] {
        assert!(saved.windows(kept.len()).any(|window| window == kept));
    }
    let (kernel, stats) = fixture.run(&mock(), Mode::Use);
    assert_eq!((kernel.as_str(), stats.warning), ("mock:fast", None));
}

#[test]
fn any_damage_gives_the_right_result_and_spares_the_whole_lines() {
    let (fixture, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(1));
    let [other, own] = fixture.text.lines().skip(2).collect::<Vec<_>>()[..] else { panic!("{}", fixture.text) };
    let holds = |bytes: &[u8], line: &str| bytes.split(|&byte| byte == b'\n').any(|held| held == line.as_bytes());
    let mut spared = 0;
    for round in 0..1000 {
        let bytes = damaged(&mut rng, fixture.text.as_bytes());
        fs::write(&fixture.path, &bytes).unwrap();
        let (kernel, stats) = fixture.run(&mock(), if round % 10 == 0 { Mode::On } else { Mode::Use });
        let is_newer = stats.warning.is_some_and(|warning| warning.contains("it has format"));
        let text = String::from_utf8_lossy(&bytes);
        if holds(&bytes, own) && !is_newer {
            assert_eq!(kernel, "mock:fast", "{text}");
            spared += 1;
        }
        assert_eq!(holds(&fs::read(&fixture.path).unwrap(), other), holds(&bytes, other), "{text}");
    }
    assert!((100..900).contains(&spared), "{spared}");
}

#[test]
fn a_newer_or_oversized_file_is_neither_used_nor_changed() {
    let fixture = Fixture::new();
    let newer = fixture.text.replace("format 1", "format 2");
    for (text, cause) in [(newer, "format 2"), (fixture.text.clone() + &" ".repeat(64 << 20), "64 MiB")] {
        fs::write(&fixture.path, &text).unwrap();
        fixture.assert_falls_back(&mock(), cause);
        fixture.run(&mock(), Mode::On);
        assert!(fs::read_to_string(&fixture.path).unwrap() == text);
    }
}

#[test]
fn a_read_only_file_is_used_and_not_changed() {
    let fixture = Fixture::new();
    let mut permissions = fs::metadata(&fixture.path).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&fixture.path, permissions).unwrap();
    let device = with_tuning(mock().device(0), Mode::On, Some(&fixture.path));
    assert_eq!((run_ab(&device), device.tuning_stats().warning), ("mock:fast".into(), None));
    product(&device, [3, 3, 3]).plan().unwrap();
    assert!(device.tuning_stats().warning.unwrap().contains("read-only"));
    assert!(tune::tune(&[product(&device, [4, 4, 4])], |_, _| ()).is_err());
    assert_eq!(fs::read_to_string(&fixture.path).unwrap(), fixture.text);
}

const WRITER: &str = "POLYGEMM_TEST_WRITER";

/// Starts a process that tunes `count` problems of its own into a file, by running the named test again.
fn start_writer(test: &str, path: &Path, id: usize, count: usize) -> std::process::Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test]).env(WRITER, format!("{id} {count} {}", path.display()));
    command.stdout(Stdio::null()).spawn().unwrap()
}

/// Does the work of a process that [`start_writer`] started, if this is one.
fn was_writer() -> bool {
    let Ok(task) = env::var(WRITER) else { return false };
    let [id, count, path] = task.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{task}") };
    let device = with_tuning(mock().device(0), Mode::On, Some(path.as_ref()));
    for k in 1..=count.parse().unwrap() {
        product(&device, [2 + id.parse::<usize>().unwrap(), 2, k]).plan().unwrap();
    }
    assert_eq!(device.tuning_stats().warning, None);
    true
}

#[test]
fn eight_processes_lose_no_entry() {
    if was_writer() {
        return;
    }
    let fixture = Fixture::new();
    let writers: Vec<_> =
        (1..=8).map(|id| start_writer("files::eight_processes_lose_no_entry", &fixture.path, id, 10)).collect();
    writers.into_iter().for_each(|mut writer| assert!(writer.wait().unwrap().success()));
    assert_eq!(entries(&fixture.path), 2 + 8 * 10);
}

#[test]
fn a_killed_writer_leaves_a_valid_file() {
    if was_writer() {
        return;
    }
    let fixture = Fixture::new();
    // A long file makes saving most of what a writer does.
    let other = fixture.text.lines().find(|line| line.starts_with("mock second")).unwrap();
    fs::write(&fixture.path, fixture.text.clone() + &format!("{other}\n").repeat(5000)).unwrap();
    for id in 1..=6 {
        let before = entries(&fixture.path);
        let mut writer = start_writer("files::a_killed_writer_leaves_a_valid_file", &fixture.path, id, 10_000);
        // Every reading on the way is of a whole file too.
        while entries(&fixture.path) == before {
            assert_eq!(writer.try_wait().unwrap(), None);
        }
        std::thread::sleep(Duration::from_millis(2 * id as u64));
        writer.kill().unwrap();
        writer.wait().unwrap();
        let (kernel, stats) = fixture.run(&mock(), Mode::Use);
        assert_eq!((kernel.as_str(), stats.warning), ("mock:fast", None));
        assert!(entries(&fixture.path) > before);
    }
}
