//! Reading and rotating real files, with a stand-in for the runtime that writes them.

use std::{
    fs::{self, File},
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{FutureExt, StreamExt, TryStreamExt};
use keelet_model::{ContainerId, Failure, PodUid};
use parking_lot::Mutex;
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;
use tokio::{sync::oneshot, time::timeout};

use crate::{files::LogFiles, line::MAX_RECORD, render::Renderer, *};

const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const SAMPLE: &str = "2025-01-01T00:00:01Z stdout F one\n\
    damaged\n\
    2025-01-01T00:00:02.5Z stderr P t\n\
    2025-01-01T00:00:02.6Z stderr F wo\n\
    {\"log\":\"three\\n\",\"stream\":\"stdout\",\"time\":\"2025-01-01T01:00:03+01:00\"}\n";

struct Runtime {
    directory: TempDir,
    file: Mutex<File>,
    reopens: AtomicUsize,
    refusals: AtomicUsize,
    dropped_bytes: AtomicU64,
}

impl Runtime {
    fn new() -> Arc<Self> {
        let directory = TempDir::new().unwrap();
        let file = Mutex::new(append_to(&directory.path().join("0.log")));
        Arc::new(Self { directory, file, reopens: 0.into(), refusals: 0.into(), dropped_bytes: 0.into() })
    }

    fn path(&self) -> PathBuf {
        self.directory.path().join("0.log")
    }

    fn say(&self, text: &str) {
        self.file.lock().write_all(format!("2025-01-01T00:00:00Z stdout F {text}\n").as_bytes()).unwrap();
    }

    fn reopen(&self) -> Result<(), Failure> {
        if self.refusals.load(SeqCst) > 0 {
            self.refusals.fetch_sub(1, SeqCst);
            return Err(Failure::failed("refused"));
        }
        *self.file.lock() = append_to(&self.path());
        self.reopens.fetch_add(1, SeqCst);
        Ok(())
    }

    fn rotator(self: &Arc<Self>, max_size: u64) -> Rotator {
        self.rotator_with_interval(max_size, Duration::from_millis(50))
    }

    fn rotator_with_interval(self: &Arc<Self>, max_size: u64, monitor_interval: Duration) -> Rotator {
        let settings = RotationSettings { max_size, max_files: 3, max_workers: 1, monitor_interval };
        let (runtime, counter) = (self.clone(), self.clone());
        let reopen: Reopen = Box::new(move |_| std::future::ready(runtime.reopen()).boxed());
        let count: OnDropped = Box::new(move |bytes| {
            counter.dropped_bytes.fetch_add(bytes, SeqCst);
        });
        let rotator = Rotator::new(settings, reopen, count);
        rotator.set_logs(&PodUid::new("u").unwrap(), vec![(ContainerId::new("c"), self.path())]);
        rotator
    }

    fn set_aside(&self, max_files: usize) -> PathBuf {
        LogFiles::new(self.path()).set_aside(max_files, Duration::ZERO).unwrap().rotated
    }

    /// How many deleted files of this log the process has open.
    fn pinned_files(&self) -> usize {
        let directory = self.directory.path().canonicalize().unwrap();
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.filter(|it| it.starts_with(&directory) && it.to_string_lossy().ends_with("(deleted)")).count()
    }

    fn files(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = fs::read_dir(&self.directory).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files
    }
}

fn append_to(path: &Path) -> File {
    File::options().create(true).append(true).open(path).unwrap()
}

async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(TEST_TIMEOUT, poll).await.unwrap();
}

async fn text(stream: LogStream) -> String {
    let chunks: Vec<_> = timeout(TEST_TIMEOUT, stream.try_collect()).await.unwrap().unwrap();
    String::from_utf8(chunks.concat()).unwrap()
}

async fn shown(content: &str, options: Options) -> String {
    let runtime = Runtime::new();
    fs::write(runtime.path(), content).unwrap();
    text(read(runtime.path(), options).await.unwrap()).await
}

async fn followed(followers: &Followers, runtime: &Runtime) -> (LogStream, oneshot::Sender<()>) {
    let (running, stopped) = oneshot::channel();
    (followers.follow(runtime.path(), Options::default(), stopped.map(drop)).await.unwrap(), running)
}

/// Cuts the records into files at these positions. All but the last two are compressed.
fn spread_over_files(runtime: &Runtime, records: &[String], cuts: &[usize]) {
    for (index, record) in records.iter().enumerate() {
        for _ in cuts.iter().filter(|cut| **cut == index) {
            runtime.set_aside(99);
            runtime.reopen().unwrap();
        }
        runtime.file.lock().write_all(record.as_bytes()).unwrap();
    }
    LogFiles::new(runtime.path()).compress_older(Duration::ZERO).unwrap();
}

fn across_files() -> Options {
    Options { rotated_files: true, ..Options::default() }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 48, ..ProptestConfig::default() })]
    #[test]
    fn rotated_files_read_as_one_file_would(
        partial in prop::collection::vec(any::<bool>(), 11),
        cuts in prop::collection::vec(0..12_usize, 0..5),
        tail_lines in prop::option::of(0..9_u64),
        since in prop::option::of(0..12_i64),
    ) {
        let record = |(second, partial)| format!("1970-01-01T00:00:{second:02}Z stdout {} <{second}>\n", if partial { "P" } else { "F" });
        let records: Vec<_> = partial.into_iter().chain([false]).enumerate().map(record).collect();
        let since = since.map(|second| jiff::Timestamp::from_second(second).unwrap());
        let options = Options { tail_lines, since, timestamps: true, ..across_files() };
        let runtime = Runtime::new();
        spread_over_files(&runtime, &records, &cuts);
        let (spread, whole) = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            (text(read(runtime.path(), options.clone()).await.unwrap()).await, shown(&records.concat(), options).await)
        });
        prop_assert_eq!(spread, whole);
    }
}

#[tokio::test]
async fn rotated_files_are_read_only_if_asked_for_and_a_bad_one_costs_only_itself() {
    let runtime = Runtime::new();
    let records = ["a", "b", "c", "d", "e"].map(|text| format!("2025-01-01T00:00:00Z stdout F {text}\n"));
    spread_over_files(&runtime, &records, &[1, 2, 3, 4]);
    assert_eq!(text(read(runtime.path(), Options::default()).await.unwrap()).await, "e\n");

    let (running, stopped) = oneshot::channel::<()>();
    let followers = Followers::default();
    let stream = followers.follow(runtime.path(), across_files(), stopped.map(drop)).await.unwrap();
    let files = runtime.files();
    assert_eq!(files[2].extension().unwrap(), "gz");
    fs::write(&files[2], "this is not what gzip writes").unwrap();
    fs::remove_file(&files[3]).unwrap();
    runtime.set_aside(99);
    runtime.reopen().unwrap();
    runtime.say("f");
    drop(running);
    assert_eq!(text(stream).await, "a\nd\ne\nf\n");
}

#[tokio::test]
async fn options_cut_the_log() {
    let all = Options::default;
    for (options, expected) in [
        (all(), "one\ntwo\nthree\n"),
        (Options { tail_lines: Some(0), ..all() }, ""),
        (Options { tail_lines: Some(2), ..all() }, "two\nthree\n"),
        (Options { tail_lines: Some(99), limit_bytes: Some(6), ..all() }, "one\ntw"),
        (Options { since: "2025-01-01T00:00:03Z".parse().ok(), ..all() }, "three\n"),
        (Options { only: Some(Output::Stderr), ..all() }, "two\n"),
        (
            Options { tail_lines: Some(2), timestamps: true, ..all() },
            "2025-01-01T00:00:02.500000000Z two\n2025-01-01T00:00:03.000000000Z three\n",
        ),
    ] {
        assert_eq!(shown(SAMPLE, options.clone()).await, expected, "{options:?}");
    }
}

#[tokio::test]
async fn huge_and_unfinished_records_are_kept_and_huge_junk_is_not() {
    let huge = "x".repeat(3 * MAX_RECORD);
    let content = format!("{huge}\n2025-01-01T00:00:01Z stdout F {huge}\n2025-01-01T00:00:01Z stdout P cut");
    assert!(shown(&content, Options::default()).await == format!("{huge}\ncut"));
}

#[test]
fn termination_message_is_the_end_of_the_log_even_half_rotated() {
    let runtime = Runtime::new();
    for number in 0..100 {
        runtime.say(&number.to_string());
    }
    runtime.set_aside(3);
    assert_eq!(tail_for_message(&runtime.path()).unwrap(), (20..100).map(|n| format!("{n}\n")).collect::<String>());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn output_does_not_depend_on_how_the_file_is_read(junk: Vec<u8>, size in 1..80_usize) {
        let content = [SAMPLE.as_bytes(), &junk, b"\n", SAMPLE.as_bytes()].concat();
        let mut renderer = Renderer::new(Options::default());
        let output: Vec<u8> = content.chunks(size).flat_map(|piece| renderer.feed(piece)).collect();
        prop_assert_eq!(output, b"one\ntwo\nthree\n".repeat(2));
    }
}

#[tokio::test]
async fn busy_log_is_followed_across_rotations_by_two_readers() {
    let (runtime, followers) = (Runtime::new(), Followers::default());
    let _rotator = runtime.rotator(20_000);
    let (first, running) = followed(&followers, &runtime).await;
    let (second, also_running) = followed(&followers, &runtime).await;
    let readers = [first, second].map(|stream| tokio::spawn(text(stream)));
    let writer = runtime.clone();
    let expected = tokio::task::spawn_blocking(move || {
        let lines = (0..).take_while(|_| writer.reopens.load(SeqCst) < 12).map(|number: u64| {
            writer.say(&number.to_string());
            format!("{number}\n")
        });
        lines.collect::<String>()
    });
    let expected = timeout(TEST_TIMEOUT, expected).await.unwrap().unwrap();
    drop((running, also_running));
    for reader in readers {
        assert!(reader.await.unwrap() == expected);
    }
    until(|| runtime.files().len() == 3).await;
}

#[tokio::test]
async fn stalled_follower_pins_no_deleted_file_and_resumes_with_those_that_are_left() {
    let (runtime, followers) = (Runtime::new(), Followers::default());
    let (stalled, running) = followed(&followers, &runtime).await;
    // Its progress shows that each file has been announced, and it must not hold one either.
    let (mut prompt, _running) = followed(&followers, &runtime).await;
    for number in 0..6 {
        runtime.set_aside(3);
        runtime.reopen().unwrap();
        runtime.say(&number.to_string());
        assert_eq!(prompt.next().await.unwrap().unwrap(), format!("{number}\n"));
    }
    until(|| runtime.pinned_files() == 0).await;
    drop(running);
    assert_eq!(text(stalled).await, "3\n4\n5\n");
}

#[tokio::test]
async fn followers_share_one_inotify_instance_and_leave_no_task() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (runtime, followers) = (Runtime::new(), Followers::default());
    let mut streams = Vec::new();
    for _ in 0..200 {
        streams.push(followed(&followers, &runtime).await);
    }
    // Each inotify instance has a task, and so has each follower.
    assert_eq!(tasks(), 1 + 200);
    streams.truncate(1);
    until(|| tasks() == 2).await;
    runtime.say("still heard");
    assert_eq!(streams[0].0.next().await.unwrap().unwrap(), "still heard\n");
}

#[tokio::test]
async fn young_files_stay_plain_for_collectors_and_those_that_must_go_are_counted() {
    let runtime = Runtime::new();
    runtime.say("round 1");
    let size = fs::metadata(runtime.path()).unwrap().len();
    let _rotator = runtime.rotator_with_interval(10, Duration::from_secs(3600));
    for round in 1..=4 {
        until(|| runtime.reopens.load(SeqCst) == round).await;
        if round < 4 {
            runtime.say(&format!("round {}", round + 1));
        }
    }
    assert_eq!(runtime.dropped_bytes.load(SeqCst), 2 * size);
    assert!(LogFiles::new(runtime.path()).compress_older(Duration::from_secs(3600)).unwrap());
    assert!(fs::read_to_string(&runtime.files()[1]).unwrap().ends_with("round 3\n"));
}

#[tokio::test]
async fn follower_waits_for_late_writes_to_the_old_file() {
    let runtime = Runtime::new();
    let (mut stream, running) = followed(&Followers::default(), &runtime).await;
    runtime.set_aside(3);
    fs::write(runtime.path(), "2025-01-01T00:00:01Z stdout F new\n").unwrap();
    for line in ["late", "later"] {
        runtime.say(line);
        assert_eq!(stream.next().await.unwrap().unwrap(), format!("{line}\n"));
    }
    runtime.reopen().unwrap();
    assert_eq!(stream.next().await.unwrap().unwrap(), "new\n");
    drop(running);
    assert_eq!(text(stream).await, "");
}

#[tokio::test]
async fn rotation_keeps_the_newest_files_and_compresses_the_older() {
    let runtime = Runtime::new();
    let _rotator = runtime.rotator(10);
    for round in 1..=4 {
        runtime.say(&format!("round {round}"));
        until(|| runtime.reopens.load(SeqCst) == round).await;
        let compressed = |files: &[PathBuf]| files.len() == 3 && files[1].extension().unwrap() == "gz";
        until(|| round == 1 || compressed(&runtime.files())).await;
    }
    let (files, mut older) = (runtime.files(), String::new());
    flate2::read::GzDecoder::new(File::open(&files[1]).unwrap()).read_to_string(&mut older).unwrap();
    assert!(older.ends_with("round 3\n"));
    assert!(fs::read_to_string(&files[2]).unwrap().ends_with("round 4\n"));
    assert_eq!(files[2].file_name().unwrap().len(), "0.log.20250101-000000".len());
}

#[tokio::test]
async fn rotation_cut_short_by_a_crash_is_finished() {
    let runtime = Runtime::new();
    for name in ["0.log.20200101-000000", "0.log.20200101-000000.tmp"] {
        fs::write(runtime.directory.path().join(name), "old").unwrap();
    }
    let rotated = runtime.set_aside(3);
    let _rotator = runtime.rotator(1000);
    let expected = [runtime.path(), runtime.directory.path().join("0.log.20200101-000000.gz"), rotated];
    until(|| runtime.files() == expected).await;
}

#[tokio::test]
async fn failed_reopen_puts_the_file_back_and_is_tried_again() {
    let runtime = Runtime::new();
    runtime.refusals.store(usize::MAX, SeqCst);
    runtime.say("kept");
    let _rotator = runtime.rotator(10);
    until(|| runtime.refusals.load(SeqCst) < usize::MAX && runtime.files() == [runtime.path()]).await;
    runtime.refusals.store(0, SeqCst);
    until(|| runtime.reopens.load(SeqCst) == 1).await;
    assert!(fs::read_to_string(&runtime.files()[1]).unwrap().ends_with("kept\n"));
}

#[tokio::test]
async fn forgetting_a_container_ends_its_task() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let runtime = Runtime::new();
    let rotator = runtime.rotator(10);
    assert_eq!(tasks(), 2);
    rotator.set_logs(&PodUid::new("u").unwrap(), Vec::new());
    until(|| tasks() == 1).await;
}
