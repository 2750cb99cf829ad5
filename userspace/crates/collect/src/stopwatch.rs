//! Times the steps after which the agent rests in proportion.
//!
//! The wall clock runs on while the agent is stopped or frozen, and a rest that followed it would be
//! as long again, or many times as long. So a step counts only for the CPU time that it took.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// No step counts for more. A guest's kernel can take a pause of the whole machine for CPU time.
const LONGEST_STEP: Duration = Duration::from_secs(1);

/// It must be read on the thread that started it.
pub struct Stopwatch {
    thread_cpu_time: Duration,
    began: Instant,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { thread_cpu_time: thread_cpu_time(), began: Instant::now() }
    }

    pub fn worked(&self) -> Duration {
        // Reading the CPU time is a system call, which the wall time of a brief step leaves out.
        let wall_time = self.began.elapsed();
        let cpu_time = thread_cpu_time().saturating_sub(self.thread_cpu_time);
        wall_time.min(cpu_time).min(LONGEST_STEP)
    }
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_counts_and_a_pause_does_not() {
        const WORK: Duration = Duration::from_millis(2);
        const PAUSE: Duration = Duration::from_millis(200);
        let stopwatch = Stopwatch::start();
        let until = thread_cpu_time() + WORK;
        while thread_cpu_time() < until {}
        std::thread::sleep(PAUSE);
        assert!((WORK..PAUSE).contains(&stopwatch.worked()));
    }
}
