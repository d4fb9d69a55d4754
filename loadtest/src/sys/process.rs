//! Processes and threads: where they run, what they use, and when they end.

use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, Signal, getrlimit, pidfd_getfd, pidfd_open,
    set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Protocol, Socket};

use super::signals;

const THIS_THREAD: Option<Pid> = None;

/// The processors on which this thread may run.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Keeps this thread, and those that it starts, on `cpus`.
pub fn pin(cpus: &[usize]) -> Result<()> {
    Ok(sched_setaffinity(THIS_THREAD, &cpu_set(cpus))?)
}

/// Makes this thread, and the processes that it starts, wait for their turn when they are woken.
pub fn never_preempt_on_waking() -> Result<()> {
    // SAFETY: all zeros is a valid `sched_param`, and the call only reads it.
    let status = unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
}

/// Makes `command` run on `cpus`, and die with the thread that starts it however that one ends.
pub fn confine(command: &mut Command, cpus: &[usize]) -> Result<()> {
    let set = cpu_set(cpus);
    let in_child = move || {
        sched_setaffinity(THIS_THREAD, &set)?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: between fork and exec the closure makes two system calls on data that it owns.
    // It takes no lock and allocates nothing, also when one of them fails.
    unsafe { command.pre_exec(in_child) };
    Ok(())
}

/// At SIGINT, SIGTERM or SIGHUP, calls `action` with the exit status that the signal usually gives.
/// A second signal exits. Call it while there is no other thread.
pub fn on_interrupt(action: impl FnOnce(i32) + Send + 'static) -> Result<()> {
    let signals = signals::block(&[Signal::INT, Signal::TERM, Signal::HUP])?;
    thread::spawn(move || {
        let next_status = || 128 + signals.wait().expect("the signals are valid").as_raw();
        action(next_status());
        // `timeout` and some wrappers send one interruption twice: to the process and to its group.
        thread::sleep(Duration::from_secs(1));
        process::exit(next_status());
    });
    Ok(())
}

/// Gives a child's TCP sockets the congestion control that ostia uses on loopback. The connections that it accepts
/// inherit that from its listeners.
pub fn use_reno(pid: u32) -> Result<()> {
    let child = Pid::from_raw(pid as i32).context("no such process")?;
    let child = pidfd_open(child, PidfdFlags::empty())?;
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let socket = match pidfd_getfd(&child, entry?.file_name().to_string_lossy().parse()?, PidfdGetfdFlags::empty())
        {
            Err(Errno::BADF) => continue,
            descriptor => Socket::from(descriptor?),
        };
        if socket.protocol().is_ok_and(|protocol| protocol == Some(Protocol::TCP)) {
            socket.set_tcp_congestion(b"reno")?;
        }
    }
    Ok(())
}

/// Takes processors that [`allowed_cpus`] gave.
fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}

/// Allows as many open files as the system will, here and in children.
pub fn raise_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Waits for a thread, and passes its panic on.
pub fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))
}

pub fn thread_cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ThreadCPUTime).try_into()?)
}

/// User and system time of all the threads of a process.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut clock = 0;
    // SAFETY: the call writes one clock's number at the address that it is given, which outlives it.
    let error = unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock) };
    ensure!(error == 0, io::Error::from_raw_os_error(error));
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec` at the address that it is given, which outlives it.
    let result = unsafe { libc::clock_gettime(clock, &raw mut time) };
    ensure!(result == 0, io::Error::last_os_error());
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// A memory figure of a process, such as `VmRSS` or its peak `VmHWM`.
pub fn memory_bytes(pid: u32, field: &str) -> Result<f64> {
    bytes_field(&format!("/proc/{pid}/status"), field)
}

/// What the machine can give without swapping.
pub fn available_memory_bytes() -> Result<f64> {
    bytes_field("/proc/meminfo", "MemAvailable")
}

fn bytes_field(path: &str, field: &str) -> Result<f64> {
    let kibibytes = proc_field(path, field)?;
    Ok(kibibytes.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}

/// The value of the first `field: value` line in a file.
pub fn proc_field(path: &str, field: &str) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(name, _)| name.trim() == field).with_context(|| format!("{path} has no {field}"))?;
    Ok(value.trim().to_owned())
}
