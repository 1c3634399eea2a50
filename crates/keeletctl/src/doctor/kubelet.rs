//! Finds the node agent that is running, for its flags.

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use keelet_model::Failure;

const ADVICE: &str = "give its flags, as in keeletctl doctor -- --config=FILE --kubeconfig=FILE";

pub(super) struct Process {
    pub(super) pid: u32,
    pub(super) name: &'static str,
    pub(super) flags: Vec<OsString>,
    /// Its binary, even if that has been replaced since.
    pub(super) program: PathBuf,
    /// Where its relative paths start.
    pub(super) cwd: PathBuf,
}

/// Finds the agent and enters its working directory, where the relative paths in its flags start.
pub(super) fn enter(proc: &Path) -> Result<Process, Failure> {
    let process = find(proc)?;
    std::env::set_current_dir(&process.cwd)
        .map_err(|error| Failure::failed(error).context(format_args!("cannot enter {}", process.cwd.display())))?;
    Ok(process)
}

pub(super) fn find(proc: &Path) -> Result<Process, Failure> {
    let entries = fs::read_dir(proc).map_err(|error| Failure::failed(error).context(proc.display()))?;
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut found: Vec<_> = pids.filter_map(|pid| agent(proc, pid)).collect();
    found.sort_by_key(|process| process.pid);
    if found.len() > 1 {
        let pids = Vec::from_iter(found.iter().map(|process| process.pid.to_string())).join(", ");
        return Err(Failure::failed(format_args!(
            "several kubelets are running (pids {pids}): choose one and {ADVICE}"
        )));
    }
    found.pop().ok_or_else(|| Failure::failed(format_args!("no kubelet is running: {ADVICE}")))
}

/// Anyone can name a process `kubelet`, and a pod can run a nested one. Neither may choose what root reads.
fn agent(proc: &Path, pid: u32) -> Option<Process> {
    let directory = proc.join(pid.to_string());
    // Reading a command line waits for the process's memory, which a pod on a dead mount can hold for ever.
    let status = fs::read_to_string(directory.join("status")).ok()?;
    let is_root = status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace().all(|id| id == "0");
    let namespace = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
    if !is_root || namespace(&directory) != namespace(&proc.join("self")) {
        return None;
    }
    let command = fs::read(directory.join("cmdline")).ok()?;
    let mut words = command.strip_suffix(&[0]).unwrap_or(&command).split(|byte| *byte == 0).map(OsStr::from_bytes);
    let program = Path::new(words.next()?).file_name()?;
    let name = ["kubelet", "keelet"].into_iter().find(|name| program == *name)?;
    Some(Process {
        pid,
        name,
        flags: words.map(Into::into).collect(),
        program: directory.join("exe"),
        cwd: directory.join("cwd"),
    })
}
