//! What the core costs for each pod, on a full node and on one ten times as full. The model world's own time and memory
//! are not counted.
//!
//! `cargo run --profile sim -p keelet-sim --example growth`

use std::{alloc::System, process::ExitCode, time::Duration};

use keelet_model::Quantity;
use keelet_sim::{Setup, Sim};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn heap_bytes() -> usize {
    let stats = HEAP.stats();
    stats.bytes_allocated - stats.bytes_deallocated
}

/// Pods arrive at twenty a second, as from a scheduler.
fn for_each_pod(sim: &mut Sim, pods: u32, action: impl Fn(&mut Sim, &str)) {
    for number in 0..pods {
        action(sim, &format!("pod{number}"));
        sim.pass(Duration::from_millis(50));
    }
    sim.settle();
}

fn full_node(pods: u32) -> Sim {
    let mut setup = Setup::default();
    setup.settings.allocatable.insert("pods".into(), Quantity::from_units(pods.into()));
    let mut sim = Sim::new(setup, 0, false);
    sim.lap();
    for_each_pod(&mut sim, pods, |sim, name| sim.create(&format!("{name} volume | main cpu=2m memory=1Mi")));
    sim
}

fn main() -> ExitCode {
    println!("for each pod:\n pods  start µs  idle minute µs  restart µs  delete µs  heap KiB");
    for pods in [110, 1100] {
        let mut sim = full_node(pods);
        let start = sim.lap();
        sim.pass(Duration::from_secs(60));
        let idle = sim.lap();
        sim.crash(Duration::ZERO);
        sim.pass(Duration::from_secs(60));
        let restart = sim.lap();
        for_each_pod(&mut sim, pods, Sim::delete);
        let delete = sim.lap();
        if let Some(violation) = sim.violation() {
            eprintln!("{violation}");
            return ExitCode::FAILURE;
        }

        let core = full_node(pods).into_core();
        let with_core = heap_bytes();
        drop(core);
        let heap = (with_core - heap_bytes()) as f64 / 1024.0 / f64::from(pods);
        let [start, idle, restart, delete] = [start, idle, restart, delete].map(|time| (time / pods).as_micros());
        println!("{pods:5} {start:9} {idle:15} {restart:11} {delete:10} {heap:9.1}");
    }
    ExitCode::SUCCESS
}
