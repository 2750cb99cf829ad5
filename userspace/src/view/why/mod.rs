//! Verdicts with their evidence, for people and for scripts.

mod advice;
mod bar;
mod evidence;
mod findings;
mod host;
mod interference;
mod json;
mod notes;
mod settings;
mod words;

use cgmeter_diagnose::{Cause, Diagnosis};
use cgmeter_model::{Period, Workload};

pub use self::bar::state_words;
pub use self::host::HostReport;
pub use self::notes::{no_progress_note, what_was_covered};
use super::namesakes::Namesakes;

/// The report on one workload.
pub struct Report<'a> {
    pub diagnosis: &'a Diagnosis,
    most_culprits: usize,
    gaps: Option<&'a [Period]>,
    namesakes: &'a Namesakes,
}

/// The reports of one run, in which no two workloads go by one name.
pub struct Reports {
    diagnoses: Vec<Diagnosis>,
    /// The most culprits to list.
    most_culprits: usize,
    /// If the reports are about the past, the stretches of which nothing could be read.
    pub gaps: Option<Vec<Period>>,
    namesakes: Namesakes,
}

impl Reports {
    pub fn new(diagnoses: Vec<Diagnosis>, most_culprits: usize) -> Self {
        let namesakes = Namesakes::among(diagnoses.iter().flat_map(mentioned_workloads));
        Self { diagnoses, most_culprits, gaps: None, namesakes }
    }

    pub fn iter(&self) -> impl Iterator<Item = Report<'_>> {
        let Self { diagnoses, most_culprits, gaps, namesakes } = self;
        diagnoses.iter().map(|diagnosis| Report {
            diagnosis,
            most_culprits: *most_culprits,
            gaps: gaps.as_deref(),
            namesakes,
        })
    }
}

impl Report<'_> {
    pub fn name(&self) -> String {
        let subject = &self.diagnosis.subject;
        if subject.id.starts_with('/') {
            self.title(&subject.workload)
        } else {
            subject.title.clone()
        }
    }

    fn title(&self, workload: &Workload) -> String {
        self.namesakes.title(workload)
    }

    /// The worst cause, which gives the verdict.
    fn cause(&self) -> Option<&Cause> {
        self.diagnosis.causes.first()
    }
}

/// Every workload that a diagnosis can name.
fn mentioned_workloads(diagnosis: &Diagnosis) -> impl Iterator<Item = &Workload> {
    let Diagnosis { subject, evidence, victims, episodes, .. } = diagnosis;
    let details = &evidence.total.details;
    let culprits = evidence.total.culprits.iter().map(|culprit| &*culprit.workload);
    culprits
        .chain(details.relations.iter().map(|relation| &*relation.workload))
        .chain(details.slowdowns().map(|slowdown| &*slowdown.workload))
        .chain(victims.iter().map(|victim| &*victim.workload))
        .chain(episodes.iter().filter_map(|episode| episode.cause.culprit.as_deref()))
        .chain([&*subject.workload])
}

/// What `why --format json` would print for one workload.
#[cfg(test)]
pub fn json_of(diagnoser: &cgmeter_diagnose::Diagnoser) -> serde_json::Value {
    let diagnoses = diagnoser.conclude(cgmeter_diagnose::Stretch::All).unwrap();
    Reports::new(diagnoses, 5).iter().next().unwrap().to_json()
}

#[cfg(test)]
mod tests {
    use cgmeter_diagnose::{Diagnoser, Stretch};
    use cgmeter_model::{Field, Interval, RelationKind, Resource, V1Controllers};
    use cgmeter_testing::{assert_golden, incidents, sample};

    use super::*;

    fn diagnose(query: Option<&str>, interval: Interval) -> (Diagnoser, Reports) {
        let mut diagnoser = Diagnoser::new(query);
        diagnoser.add_interval(interval);
        let diagnoses = diagnoser.conclude(Stretch::All).unwrap();
        (diagnoser, Reports::new(diagnoses, 5))
    }

    fn text(query: &str, interval: Interval) -> String {
        let (_, reports) = diagnose(Some(query), interval);
        reports.iter().map(|report| format!("{report}\n")).collect()
    }

    #[test]
    fn the_report_matches_its_golden_file() {
        let limited = sample::interval().rows[0].workload.id();
        let texts = ["starved", &limited].map(|query| text(query, sample::interval())).concat();
        let json = json_of(&diagnose(Some("starved"), sample::interval()).0);
        assert_golden("why.txt", &format!("{texts}{json}\n"));
    }

    #[test]
    fn a_slowdown_matches_its_golden_file() {
        let texts = ["web", "etl"].map(|query| text(query, incidents::slowed())).concat();
        let json = json_of(&diagnose(Some("web"), incidents::slowed()).0);
        assert_golden("why-interference.txt", &format!("{texts}{}\n", json["interference"]));
    }

    #[test]
    fn a_quantile_beyond_the_buckets_is_worded_as_a_bound() {
        let interval = crate::testing::with_extreme_waits();
        let text = text(&interval.rows[0].workload.id(), interval);
        assert!(text.contains("median under 1µs, p99 over 32.0s, longest 40.0s\n"), "{text}");
    }

    fn next_step(query: &str, interval: Interval) -> String {
        let (_, reports) = diagnose(Some(query), interval);
        reports.iter().map(|report| report.next_step()).collect()
    }

    /// `/web` waits behind `/audio`, which spends `percent` of its CPU time under a real-time policy.
    fn behind_real_time(percent: u64) -> Interval {
        let mut audio = incidents::row("/audio", &[(Field::CpuNs, 700)]);
        audio.details.processes[0].real_time_ns = audio.usage.cpu_ns() * percent / 100;
        let web = incidents::behind(incidents::row("/web", &[(Field::CpuNs, 300)]), "/audio", 700);
        incidents::of(vec![web, audio])
    }

    #[test]
    fn a_quota_is_advised_only_for_what_it_restrains() {
        for (percent, expected) in [(0, [true, false]), (50, [true, true]), (100, [false, true])] {
            for query in ["web", "audio"] {
                let step = next_step(query, behind_real_time(percent));
                let advised = ["cpu.max", "audiod in audio, as it is real-time"];
                assert_eq!(advised.map(|words| step.contains(words)), expected, "{step}");
            }
        }
    }

    #[test]
    fn a_second_cause_has_a_step_of_its_own() {
        let mut interval = behind_real_time(100);
        let mut web = interval.rows.remove(0);
        web.usage.set(Field::DiskStallNs, 900_000_000);
        let web = incidents::related(web, RelationKind::Stall(Resource::Disk), "/backup", 900);
        interval.rows.extend([web, incidents::row("/backup", &[(Field::CpuNs, 100)])]);
        let json = json_of(&diagnose(Some("web"), interval.clone()).0);
        let [first, second] =
            [0, 1].map(|index| json["causes"][index]["next_step"].as_str().unwrap());
        assert_eq!(first, "Limit the I/O of backup (io.max).");
        assert!(second.contains("audiod in audio, as it is real-time"), "{second}");
        let text = text("web", interval);
        assert!(text.contains(second) && text.contains(&format!("Next: {first}")), "{text}");
    }

    #[test]
    fn the_advice_has_the_files_of_cgroup_v1() {
        let cases = [
            ("web", behind_real_time(0), ["cpu.cfs_quota_us", "cpu.shares"]),
            ("db", incidents::interval(), ["blkio.throttle.write_bps", "blkio.throttle.read_bps"]),
        ];
        for (query, mut interval, files) in cases {
            interval.health.v1_controllers = V1Controllers { cpu: true, memory: true, io: true };
            let step = next_step(query, interval);
            assert!(files.iter().all(|file| step.contains(file)), "{step}");
        }
    }

    #[test]
    fn each_kind_of_incident_matches_its_golden_file() {
        let interval = incidents::interval();
        let texts = interval.rows.iter().map(|row| text(&row.workload.id(), interval.clone()));
        let (diagnoser, reports) = diagnose(None, interval.clone());
        let host =
            HostReport { reports: &reports, coverage: &diagnoser.coverage(Stretch::All).unwrap() };
        assert_golden("why-incidents.txt", &format!("{host}\n{}", String::from_iter(texts)));
    }
}
