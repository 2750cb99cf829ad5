//! The programs that sample progress. They are attached only for a turn, and have a share of the
//! budget to themselves.

use std::time::Duration;

use anyhow::{Context, Result};
use aya::Btf;
use aya::programs::perf_event::{
    PerfEventConfig, PerfEventLink, PerfEventScope, SamplePolicy, SoftwareEvent,
};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{BtfTracePoint, PerfEvent};
use bytemuck::Zeroable;
use cgmeter_abi::progress::{
    PROGRESS_EVENTS, ProgressControl, ProgressRing, ProgressSample, RING_SAMPLES,
};
use cgmeter_events::Plan;

use super::interrupts::Reason;
use super::look::LookPolicy;
use super::patching::Patch;
use super::programs::{Programs, explain};
use super::sys::RawMap;
use super::{Probe, Uncountable, mono_ns};

const AT_SWITCH: &str = "progress_at_switch";
const AT_TICK: &str = "progress_at_tick";

/// The timer's period is the shortest that the budget allows, within these bounds.
const SHORTEST_PERIOD_NS: u64 = 1_000_000;
const LONGEST_PERIOD_NS: u64 = 8_000_000;

/// A context switch can end a sample too. At least this many may do so in each period of the timer,
/// and at most this many in a millisecond.
const SWITCHES: u64 = 6;

/// How often to read the rings. The switches and the timer fill one in 73 ms at the soonest.
pub const DRAIN_PERIOD: Duration = Duration::from_millis(40);

/// So many of a ring's oldest samples may be overwritten while it is copied.
const OVERWRITABLE_SAMPLES: u64 = 16;

/// What a sample costs, apart from reading the counters.
const SAMPLE_NS: u64 = 150;

/// What a switch that ends no sample costs, which is the kernel's call of one more program.
const SKIPPED_SWITCH_NS: u64 = 40;

/// A timer interrupts its CPU when it is opened, started and closed.
const INTERRUPTS_PER_TIMER: u64 = 3;

/// Stands in for an allowance of zero or less, which then gives a period that is too long.
const LEAST_ALLOWANCE: f64 = 1e-9;

#[derive(Clone, Copy)]
pub struct ProgressOptions {
    /// The columns of the progress event, cycles and `llc-misses`.
    pub columns: [Option<usize>; PROGRESS_EVENTS],
    /// The share of the time in which progress is sampled.
    pub duty: f64,
    /// The share of the budget that is set aside for sampling.
    pub budget_share: f64,
}

pub struct ProgressSampler {
    options: ProgressOptions,
    /// The share of a CPU that it may take during a turn.
    allowance: f64,
    controls: RawMap<u32>,
    rings: RawMap<u32>,
    /// The hook on switches, if it stays attached between turns.
    standing_link: Option<BtfTracePointLink>,
    turn: Option<Turn>,
    /// How many samples were overwritten before they were read.
    pub lost: u64,
    /// An estimate of what all the samples have cost.
    pub cost_ns: u64,
}

struct Turn {
    /// Each sampled CPU, and how many samples had been written to its ring when it was last read.
    cpus: Vec<(u32, u64)>,
    sample_ns: u64,
    /// What the timers and the skipped switches of all CPUs take together, as a share of one CPU.
    standing_cost: f64,
    drained_mono_ns: u64,
    /// The hook on switches, unless it stays attached.
    link: Option<BtfTracePointLink>,
    timers: Vec<PerfEventLink>,
}

impl ProgressOptions {
    /// These options with each alias replaced by the column that is really read, or the reason why
    /// there can be no sampling.
    pub(super) fn usable(
        self,
        plan: &Plan,
        uncountable: &[Option<Uncountable>],
        cpus: usize,
    ) -> Result<Self, String> {
        if let Some(progress) = self.columns[0].filter(|column| uncountable[*column].is_some()) {
            return Err(format!(
                "`{}` cannot be counted here; --progress-event can name another event",
                plan.columns[progress].name
            ));
        }
        let original = |column| {
            plan.aliases
                .iter()
                .find(|(alias, _)| *alias == column)
                .map_or(column, |&(_, original)| original)
        };
        let columns = self.columns.map(|column| column.map(original));
        if cpus > 1 {
            Ok(Self { columns, ..self })
        } else {
            Err("this host has one CPU".to_owned())
        }
    }
}

impl ProgressSampler {
    pub fn load(
        programs: &mut Programs,
        btf: &Btf,
        options: ProgressOptions,
        budget: Option<f64>,
    ) -> Result<Self> {
        programs.get::<BtfTracePoint>(AT_SWITCH)?.load("sched_switch", btf).map_err(explain)?;
        programs.get::<PerfEvent>(AT_TICK)?.load().map_err(explain)?;
        Ok(Self {
            options,
            allowance: budget.map_or(1.0, |budget| budget * options.budget_share / options.duty),
            controls: programs.take_raw_map("SAMPLING")?,
            rings: programs.take_raw_map("PROGRESS")?,
            standing_link: None,
            turn: None,
            lost: 0,
            cost_ns: 0,
        })
    }
}

impl Probe {
    /// Attaches the hook on switches for good, if sampling is continuous and some CPU is quiet.
    pub(super) fn prepare_progress(&mut self) {
        if self.look.policy == LookPolicy::Always
            && self.cpus.has_quiet()
            && let Ok(sampler) = &mut self.progress
        {
            match self.programs.link(AT_SWITCH) {
                Ok(link) => sampler.standing_link = Some(link),
                Err(err) => self.progress = Err(format!("{err:#}")),
            }
        }
    }

    /// Starts to sample `cpus`, with a timer on those of them that are `busy`. `switch_rates` has
    /// every CPU's switches a second. All the CPUs together should make at most one sample in
    /// `spacing_ns`. The inner error says why sampling is not allowed.
    pub fn begin_progress(
        &mut self,
        cpus: &[u32],
        busy: &[u32],
        switch_rates: &[f64],
        spacing_ns: u64,
    ) -> Result<Result<(), &'static str>> {
        let read_ns = self.cost().each_read_ns.unwrap_or(0);
        let interrupt_ns = self.cpus.interrupts.each_ns();
        let Ok(sampler) = &mut self.progress else { return Ok(Ok(())) };
        let needs_link = sampler.standing_link.is_none();
        if needs_link && self.cpus.has_quiet() {
            return Ok(Err("attaching its hook would interrupt the isolated or quiet CPUs"));
        }
        if cpus.iter().any(|cpu| *cpu >= self.blamed_cpus) {
            return Ok(Err("too many CPUs have been plugged in since cgmeter started"));
        }
        let skipped_switch_costs =
            switch_rates.iter().map(|rate| rate * SKIPPED_SWITCH_NS as f64 / 1e9);
        let allowance = sampler.allowance - skipped_switch_costs.clone().fold(0.0, f64::max);
        // The leader is read twice. A tick is taken to cost as much as an interrupt that we send.
        let sample_ns = SAMPLE_NS + 2 * read_ns;
        let period_cost_ns = interrupt_ns + (1 + SWITCHES) * sample_ns;
        let affordable_period_ns = (period_cost_ns as f64 / allowance.max(LEAST_ALLOWANCE)) as u64;
        let period_ns = SHORTEST_PERIOD_NS.max(affordable_period_ns);
        if period_ns > LONGEST_PERIOD_NS {
            return Ok(Err(
                "the overhead budget is too small for it, at this host's rate of switches and cost of interrupts",
            ));
        }
        let spacing_ns = spacing_ns * cpus.len() as u64;
        let period_ns = ((1 + SWITCHES) * spacing_ns).clamp(period_ns, LONGEST_PERIOD_NS);
        let affordable_ns = ((allowance * period_ns as f64) as u64).saturating_sub(interrupt_ns);
        let samples = (affordable_ns / sample_ns).min(period_ns / spacing_ns);
        let switches =
            samples.saturating_sub(1).clamp(SWITCHES, SWITCHES * period_ns / SHORTEST_PERIOD_NS);
        log::debug!(
            "a sample of progress every {period_ns} ns, and at up to {switches} switches in between"
        );
        let columns =
            sampler.options.columns.map(|column| column.map_or(u64::MAX, |index| index as u64));
        let control = ProgressControl { turn: mono_ns(), period_ns, switches, columns };

        let mut timers = Vec::new();
        for &cpu in busy {
            if self.cpus.quiet.contains(&cpu) {
                continue;
            }
            let program = self.programs.get::<PerfEvent>(AT_TICK)?;
            let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
            let scope = PerfEventScope::AllProcessesOneCpu { cpu };
            let link = program
                .attach(clock, scope, SamplePolicy::Period(period_ns), false)
                .with_context(|| format!("starting a timer on CPU {cpu}"))?;
            timers.push(program.take_link(link)?);
            self.cpus.interrupts.count(cpu, Reason::Setup, INTERRUPTS_PER_TIMER);
        }
        let written = |cpu: &u32| Ok((*cpu, sampler.rings.get::<ProgressRing>(*cpu)?.written));
        let mut turn = Turn {
            cpus: cpus.iter().map(written).collect::<Result<_>>()?,
            sample_ns,
            standing_cost: skipped_switch_costs.sum::<f64>()
                + (timers.len() as u64 * interrupt_ns) as f64 / period_ns as f64,
            drained_mono_ns: mono_ns(),
            link: None,
            timers,
        };
        if needs_link {
            let attach = |probe: &mut Self| probe.programs.link(AT_SWITCH);
            turn.link = Some(self.patch(Patch::BeginProgress, 1, attach)?);
            turn.drained_mono_ns = mono_ns();
        }
        let Ok(sampler) = &mut self.progress else { return Ok(Ok(())) };
        sampler.turn = Some(turn);
        for &cpu in cpus {
            sampler.controls.set(cpu, bytemuck::bytes_of(&control))?;
        }
        Ok(Ok(()))
    }

    /// Hands `take` each new sample with its CPU.
    pub fn drain_progress(&mut self, mut take: impl FnMut(u32, &ProgressSample)) -> Result<()> {
        let Ok(ProgressSampler { turn: Some(turn), rings, lost, cost_ns, .. }) = &mut self.progress
        else {
            return Ok(());
        };
        let now_ns = mono_ns();
        let elapsed_ns = now_ns - std::mem::replace(&mut turn.drained_mono_ns, now_ns);
        *cost_ns += (turn.standing_cost * elapsed_ns as f64) as u64;
        for (cpu, read) in &mut turn.cpus {
            let ring =
                rings.get::<ProgressRing>(*cpu).context("reading the samples of progress")?;
            let oldest_intact =
                (ring.written + OVERWRITABLE_SAMPLES).saturating_sub(RING_SAMPLES as u64);
            let first = oldest_intact.max(*read);
            for at in first..ring.written {
                take(*cpu, &ring.samples[at as usize % RING_SAMPLES]);
            }
            *lost += first - *read;
            *cost_ns += (ring.written - *read) * turn.sample_ns;
            *read = ring.written;
        }
        Ok(())
    }

    pub fn end_progress(&mut self) -> Result<()> {
        let Ok(sampler) = &mut self.progress else { return Ok(()) };
        let Some(Turn { cpus, link, timers, .. }) = sampler.turn.take() else { return Ok(()) };
        drop(timers);
        let no_turn = ProgressControl::zeroed();
        let clear =
            |(cpu, _): &(u32, u64)| sampler.controls.set(*cpu, bytemuck::bytes_of(&no_turn));
        let cleared = cpus.iter().try_for_each(clear);
        if let Some(link) = link {
            self.patch(Patch::EndProgress, 1, |_| drop(link));
        }
        Ok(cleared?)
    }
}
