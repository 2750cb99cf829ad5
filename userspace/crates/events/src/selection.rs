//! From `-e`, `-M` and `--preset` to the list of events and the metrics over it.

use anyhow::{Context, Result, bail, ensure};
use cgmeter_abi::MAX_EVENTS;
use cgmeter_model::{Buckets, EventInfo, Schema, UsualEvent};

use super::catalog::MetricSource;
use super::compile::{Compiled, UserDefinitions};
use super::expand::MAX_METRICS;
use super::plan::{Bundle, Plan};
use super::syntax::{self, MetricItem, Spec};
use super::tool::ToolEvent;
use super::{CounterKind, Encoding, Event, Metric, Preset, Resolver, Scope, builtin};

/// What is counted when no `-e` is given, with `llc-misses` where the CPU has it.
const DEFAULTS: &str = "cycles,instructions,cache-misses";

/// The metrics that are on whenever their events are.
const FREE_METRICS: [&str; 2] = ["ipc", "mpki"];

/// What the user asked to count: each `-e`, `-M` and `--preset`.
pub struct Request<'a> {
    pub events: &'a [String],
    pub metrics: &'a [String],
    pub presets: &'a [Preset],
    /// What counts as progress, if not `instructions`. It is counted too.
    pub progress: Option<&'a str>,
}

/// The events and metrics that a request comes to on one machine, and the plan for counting them.
#[derive(Clone)]
pub struct Selection {
    pub events: Vec<Event>,
    pub metrics: Vec<Metric>,
    pub plan: Plan,
    /// The position of the event that counts as progress, if there is one.
    pub progress: Option<usize>,
}

impl Selection {
    /// The events and metrics as the outputs describe them.
    pub fn schema(&self, buckets: Buckets) -> Schema {
        let info = |event: &Event| EventInfo {
            name: event.name.clone(),
            scale: event.scale,
            unit: event.unit.clone(),
            scope: event.scope,
            usual: None,
            cache_level: event.cache_level,
        };
        let mut events: Vec<_> = self.events.iter().map(info).collect();
        for (usual, encoding) in [
            (UsualEvent::Cycles, Encoding::CYCLES),
            (UsualEvent::Instructions, Encoding::INSTRUCTIONS),
            (UsualEvent::CacheMisses, Encoding::CACHE_MISSES),
            (UsualEvent::LlcMisses, Encoding::LLC_MISSES),
        ] {
            if let Some(at) = self.events.iter().position(|event| event.generic == Some(encoding)) {
                events[at].usual = Some(usual);
            }
        }
        Schema { events, metrics: self.metrics.clone(), buckets, node_name: None }
    }

    /// Makes it no error if an event cannot be counted.
    pub fn optional(mut self) -> Self {
        for event in self.events.iter_mut().chain(&mut self.plan.columns) {
            event.required = false;
        }
        self
    }

    /// The metrics that can never have a value, gathered by cause.
    pub fn unavailable_metrics(&self) -> Vec<(String, &str)> {
        let mut causes: Vec<(String, &str)> = Vec::new();
        for Metric { name, unavailable, .. } in &self.metrics {
            let Some(why) = unavailable else { continue };
            match causes.iter_mut().find(|(_, cause)| cause == why) {
                Some((names, _)) => *names += &format!(", `{name}`"),
                None => causes.push((format!("`{name}`"), why)),
            }
        }
        causes
    }
}

impl Resolver {
    pub fn select(&self, request: &Request<'_>) -> Result<Selection> {
        self.operands.set(0);
        let mut builder =
            SelectionBuilder { resolver: self, events: vec![], metrics: vec![], groups: vec![] };
        if request.events.is_empty() {
            builder.add_events(DEFAULTS, false)?;
            if self.has_llc_misses() {
                builder.add_events("llc-misses", false)?;
            }
        }
        for list in request.events {
            builder.add_events(list, true).context("--event")?;
        }
        let named_progress = match request.progress {
            Some(name) => Some(builder.add_progress(name).context("--progress-event")?),
            None => None,
        };
        for list in request.presets.iter().flat_map(|preset| preset.event_lists()) {
            builder.add_events(list, false)?;
        }
        builder.add_metrics(request.metrics).context("--metric")?;
        for &preset in request.presets {
            for metric in preset.metrics().iter().filter_map(|name| builtin::metric(name)) {
                let compiled = self.builtin_metric(metric)?;
                if compiled.metric.unavailable.is_none() || preset.promises(metric.name) {
                    builder.add_metric(compiled)?;
                }
            }
        }
        builder.add_free_metrics()?;
        builder.add_leaders()?;
        let SelectionBuilder { events, mut metrics, groups, .. } = builder;
        let plan = Plan::new(&self.machine, &events, groups, &mut metrics)?;
        let progress = named_progress
            .or(events.iter().position(|event| event.generic == Some(Encoding::INSTRUCTIONS)));
        Ok(Selection { events, metrics, plan, progress })
    }

    /// Whether `name` is a metric's and no event's.
    pub fn means_metric(&self, name: &str) -> bool {
        self.is_metric(name) && !self.is_event(name)
    }

    /// An Arm core whose model has the event may still lack it, as in an emulator or under a
    /// hypervisor's filter. Its driver then leaves it out of what it publishes.
    fn has_llc_misses(&self) -> bool {
        let is_left_out = self.machine.cores().all(|core| {
            core.events.contains_key("cpu_cycles")
                && !core.events.contains_key(builtin::ARM_LLC_MISSES)
        });
        let event = Spec::parse("llc-misses").ok().and_then(|spec| self.event(&spec).ok());
        !is_left_out && event.is_some_and(|event| event.unavailable.is_none())
    }

    /// The events of a list, or those that a metric needs.
    pub fn events_of(&self, list: &str) -> Result<Vec<Event>> {
        if !self.means_metric(list) {
            let specs = syntax::event_list(list)?.into_iter().flat_map(|item| item.specs);
            return specs.map(|spec| Ok(self.event(&spec)?)).collect();
        }
        let mut all = Vec::new();
        for Compiled { metric, events } in self.metrics(list, UserDefinitions::default())? {
            if let Some(why) = metric.unavailable {
                bail!("cannot work out `{}`: {why}", metric.name);
            }
            all.extend(events);
        }
        Ok(all)
    }
}

/// A selection while it is being built.
struct SelectionBuilder<'a> {
    resolver: &'a Resolver,
    events: Vec<Event>,
    metrics: Vec<Metric>,
    /// The lists' `{groups}`.
    groups: Vec<Bundle>,
}

impl SelectionBuilder<'_> {
    fn add_events(&mut self, list: &str, required: bool) -> Result<()> {
        for item in syntax::event_list(list)? {
            let mut members = Vec::new();
            for spec in &item.specs {
                let tool = ToolEvent::of(spec);
                if let Some(ToolEvent::Metric { name, expression }) = tool {
                    self.add_metrics(&[format!("{name}={expression}")])?;
                    continue;
                }
                let required = required && tool.is_none();
                let event = Event { required, ..self.resolver.event(spec)? };
                let at = self.add_listed_event(event)?;
                if self.events[at].scope == Scope::Cpu && !members.contains(&at) {
                    members.push(at);
                }
            }
            if members.len() > 1 {
                self.groups.push(Bundle { members, strict: !item.weak });
            }
        }
        Ok(())
    }

    /// Adds an event of a list, unless it is there, and returns the position that its group takes.
    fn add_listed_event(&mut self, mut event: Event) -> Result<usize> {
        // perf lets different events have one `name=`. Our outputs go by the name.
        let clashes = |a: &Event, b: &Event| a.name == b.name && a.counters != b.counters;
        while self.events.iter().any(|other| clashes(other, &event)) {
            event.name.push('\'');
        }
        // A preset's group takes an event that is there already under another name, such
        // as `cycles` for `cpu-cycles`. The second name is then an alias, and is not read.
        let equivalent = if event.required { None } else { self.find(&event) };
        let own = match self.events.iter().position(|other| other.name == event.name) {
            Some(at) => at,
            None => self.push(event)?,
        };
        Ok(equivalent.unwrap_or(own))
    }

    fn add_progress(&mut self, name: &str) -> Result<usize> {
        let specs =
            Vec::from_iter(syntax::event_list(name)?.into_iter().flat_map(|item| item.specs));
        let [spec] = &specs[..] else { bail!("`{name}` is not one event") };
        let event = Event { required: true, ..self.resolver.event(spec)? };
        ensure!(
            event.scope == Scope::Cpu && ToolEvent::of(spec).is_none(),
            "`{name}` is not counted for each task"
        );
        let at = self.find_or_add(event)?;
        self.events[at].required = true;
        Ok(at)
    }

    fn add_metrics(&mut self, lists: &[String]) -> Result<()> {
        let items =
            lists.iter().map(|list| syntax::metric_list(list)).collect::<Result<Vec<_>>>()?;
        let count = items.iter().map(Vec::len).sum::<usize>();
        ensure!(count <= MAX_METRICS, "there are {count} metrics, and the limit is {MAX_METRICS}");
        let mut metric_sources: Vec<MetricSource> = Vec::new();
        for MetricItem { name, expression } in items.iter().flatten() {
            let Some(expression) = *expression else { continue };
            let clashes = metric_sources
                .iter()
                .any(|source| source.name == *name && source.expression != expression);
            ensure!(!clashes, "two different metrics are called `{name}`");
            metric_sources.push(MetricSource {
                name: (*name).to_owned(),
                expression: expression.to_owned(),
                ..MetricSource::default()
            });
        }
        metric_sources.sort_by(|a, b| a.name.cmp(&b.name));
        let events = self.events.clone();
        let own = UserDefinitions { metric_sources: &metric_sources, events: &events };
        for item in items.iter().flatten() {
            for compiled in self.resolver.metrics(item.name, own)? {
                self.add_metric(compiled)?;
            }
        }
        Ok(())
    }

    fn add_metric(&mut self, Compiled { mut metric, events }: Compiled) -> Result<()> {
        if self.metrics.iter().all(|other| other.name != metric.name) {
            let columns = events
                .into_iter()
                .map(|event| self.find_or_add(event))
                .collect::<Result<Vec<_>>>()?;
            metric.value.renumber(&mut |own| columns[own]);
            self.metrics.push(metric);
        }
        Ok(())
    }

    /// Adds the metrics that need no further event: `FREE_METRICS`, and those that a catalogue
    /// attaches to an event. They are placed before the metrics that were asked for.
    fn add_free_metrics(&mut self) -> Result<()> {
        let resolver = self.resolver;
        let asked_for = self.metrics.len();
        let is_attached = |name: &String| {
            let metric_sources = resolver.catalog.metrics.get(&name.to_lowercase());
            metric_sources.into_iter().flatten().any(|metric_source| metric_source.attached)
        };
        let attached = self.events.iter().map(|event| event.name.clone()).filter(is_attached);
        for name in FREE_METRICS.map(String::from).into_iter().chain(attached).collect::<Vec<_>>() {
            for compiled in resolver.metrics(&name, UserDefinitions::default())? {
                let is_free = compiled.events.iter().all(|event| self.find(event).is_some());
                if is_free && compiled.metric.unavailable.is_none() {
                    self.add_metric(compiled)?;
                }
            }
        }
        self.metrics.rotate_left(asked_for);
        Ok(())
    }

    /// Adds the `slots` that each of Intel's `topdown-*` events needs.
    fn add_leaders(&mut self) -> Result<()> {
        for event in self.events.clone() {
            for counter in
                event.counters.iter().filter(|counter| counter.kind == CounterKind::SlotsShare)
            {
                let hybrid = self.resolver.machine.is_hybrid();
                let name = if hybrid { format!("{}/slots/", counter.pmu) } else { "slots".into() };
                let spec =
                    Spec::parse(&name)?.with_modifiers(&counter.encoding.exclude.modifiers());
                self.find_or_add(self.resolver.event(&spec)?)?;
            }
        }
        Ok(())
    }

    fn find(&self, event: &Event) -> Option<usize> {
        self.events.iter().position(|other| other.counts_like(event))
    }

    /// The position of an event that counts like this one, which is added if there is none.
    fn find_or_add(&mut self, mut event: Event) -> Result<usize> {
        if let Some(at) = self.find(&event) {
            return Ok(at);
        }
        while self.events.iter().any(|other| other.name == event.name) {
            event.name.push('\'');
        }
        self.push(event)
    }

    fn push(&mut self, event: Event) -> Result<usize> {
        ensure!(self.events.len() < MAX_EVENTS, "at most {MAX_EVENTS} events can be counted");
        self.events.push(event);
        Ok(self.events.len() - 1)
    }
}
