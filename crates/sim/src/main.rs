//! Runs a range of seeds, or replays one with its trace.

use std::{collections::BTreeMap, process::ExitCode, time::Instant};

const USAGE: &str = "usage: keelet-sim SEED                 replay one seed and print its trace
       keelet-sim FIRST END [THREADS]  run the seeds from FIRST up to, but not including, END";
/// How many seeds are shown for each broken promise.
const SHOWN: usize = 8;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|word| word.parse()).collect();
    let passed = match numbers.as_deref() {
        Ok(&[seed]) => {
            let (violation, trace) = keelet_sim::replay(seed);
            print!("{trace}");
            violation.is_none()
        }
        Ok(&[first, end]) if first < end => run(first, end, std::thread::available_parallelism().map_or(1, Into::into)),
        Ok(&[first, end, threads @ 1..=1024]) if first < end => run(first, end, threads as usize),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(first: u64, end: u64, threads: usize) -> bool {
    let began = Instant::now();
    let failures = keelet_sim::run_seeds(first..end, threads);
    let mut by_promise = BTreeMap::<_, Vec<_>>::new();
    for failure in &failures {
        by_promise.entry(failure.1.promise).or_default().push(failure);
    }
    for (promise, failures) in by_promise {
        println!("{promise:?}: {} seeds", failures.len());
        for (seed, violation) in failures.iter().take(SHOWN) {
            println!("  seed {seed}: {}", violation.how);
        }
    }
    println!("{} seeds, {} failed, in {:.1?}", end - first, failures.len(), began.elapsed());
    failures.is_empty()
}
