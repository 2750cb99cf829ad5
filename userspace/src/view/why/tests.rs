//! The answers to made-up incidents.

use cgmeter_diagnose::{Diagnoser, Usual};
use cgmeter_model::{Field, Interval, RelationKind, Resource, V1Controllers};
use cgmeter_testing::{assert_golden, incidents, sample};

use super::*;

fn diagnoser(query: Option<&str>, interval: Interval) -> Diagnoser {
    let mut diagnoser = Diagnoser::new(query);
    diagnoser.add_interval(interval);
    diagnoser
}

fn reports(query: Option<&str>, interval: Interval) -> Reports {
    Reports::new(diagnoser(query, interval).conclude(&Usual::default()).unwrap(), Vec::new(), 5)
}

fn text(query: &str, interval: Interval) -> String {
    reports(Some(query), interval).of_the_workload(true) + "\n"
}

fn json(query: &str, interval: Interval) -> serde_json::Value {
    json_of(diagnoser(Some(query), interval))
}

#[test]
fn the_report_matches_its_golden_file() {
    let limited = sample::interval().rows[0].workload.id();
    let texts = ["starved", &limited].map(|query| text(query, sample::interval())).concat();
    let json = self::json("starved", sample::interval());
    assert_golden("why.txt", &format!("{texts}{json}\n"));
}

#[test]
fn a_slowdown_matches_its_golden_file() {
    let texts = ["web", "etl"].map(|query| text(query, incidents::slowed())).concat();
    let json = self::json("web", incidents::slowed());
    assert_golden("why-interference.txt", &format!("{texts}{}\n", json["interference"]));
}

#[test]
fn a_slow_peer_matches_its_golden_file() {
    let text = text("api", incidents::waiting_for_a_peer());
    let json = self::json("api", incidents::waiting_for_a_peer());
    assert_golden("why-replies.txt", &format!("{text}{}\n{}\n", json["root"], json["replies"]));
}

#[test]
fn a_workload_that_only_waits_for_a_reply_does_not_look_idle() {
    let mut interval = incidents::waiting_for_a_peer();
    let client = &mut interval.rows[0];
    client.usage.set(Field::CpuNs, 0);
    client.usage.set(Field::ReplyOwedNs, None);
    client.details.replies.as_mut().unwrap().owed = Default::default();
    let answer = reports(Some("api"), interval).of_the_workload(false);
    assert!(
        !answer.contains("asleep") && answer.contains("It waits for 10.0.3.7:5432"),
        "{answer}"
    );
}

#[test]
fn a_quantile_beyond_the_buckets_is_worded_as_a_bound() {
    let interval = crate::testing::with_extreme_waits();
    let text = text(&interval.rows[0].workload.id(), interval);
    assert!(text.contains("median under 1µs, p99 over 32.0s, longest 40.0s\n"), "{text}");
}

/// `/web` waits behind `/audio`.
fn behind_audio(is_real_time: bool) -> Interval {
    let mut audio = incidents::row("/audio", &[(Field::CpuNs, 700)]);
    audio.details.tasks_mut().real_time_ns = if is_real_time { audio.usage.cpu_ns() } else { 0 };
    let web = incidents::behind(incidents::row("/web", &[(Field::CpuNs, 300)]), "/audio", 700);
    incidents::of(vec![web, audio])
}

#[test]
fn a_weight_is_advised_only_where_it_counts() {
    let step =
        |query, is_real_time| json(query, behind_audio(is_real_time))["next_step"].to_string();
    assert!(
        step("web", false).contains(
            "Put web under the cpu controller, with a weight of 400 (cpu.weight of /web)"
        )
    );
    assert!(step("audio", false).contains("To relieve web: put web under the cpu controller"));
    assert!(step("web", true).contains("audiod in audio, as it is real-time"));
    assert!(step("audio", true).contains("audiod in audio, as it is real-time"));
}

#[test]
fn a_second_cause_has_a_step_of_its_own_in_json_alone() {
    let mut interval = behind_audio(true);
    let mut web = interval.rows.remove(0);
    web.usage.set(Field::DiskStallNs, 900_000_000);
    let web = incidents::related(web, RelationKind::Stall(Resource::Disk), "/backup", 900);
    interval.rows.extend([web, incidents::row("/backup", &[(Field::CpuNs, 100)])]);
    let json = json("web", interval.clone());
    let [first, second] = [0, 1].map(|index| json["causes"][index]["next_step"].as_str().unwrap());
    assert!(first.contains("backup") && second.contains("as it is real-time"), "{json}");
    let text = text("web", interval);
    assert!(!text.contains(second) && text.contains(&format!("Next: {first}")), "{text}");
}

#[test]
fn advice_has_the_files_and_values_of_either_version() {
    let settings = |query, mut interval: Interval, is_v1| {
        interval.health.v1_controllers = V1Controllers { cpu: is_v1, memory: is_v1, io: is_v1 };
        let advice = json(query, interval)["advice"].as_array().unwrap().clone();
        let words = |piece: serde_json::Value| {
            ["action", "cgroup", "setting", "value"]
                .map(|key| piece[key].as_str().unwrap().to_owned())
                .join(" ")
        };
        Vec::from_iter(advice.into_iter().map(words))
    };
    assert_eq!(settings("web", behind_audio(false), false), ["relieve /web cpu.weight 400"]);
    assert_eq!(settings("web", behind_audio(false), true), ["relieve /web cpu.shares 4096"]);
    assert_eq!(
        settings("app", incidents::interval(), false),
        ["relieve /pod cpu.max 100000 100000"]
    );
    // The advice for a client is that for the end of its chain.
    for query in ["db", "client"] {
        assert_eq!(
            settings(query, incidents::interval(), false),
            ["restrain /backup io.max 254:0 riops=100 wiops=100"]
        );
    }
    assert_eq!(
        settings("db", incidents::interval(), true),
        ["write", "read"]
            .map(|way| format!("restrain /backup blkio.throttle.{way}_iops_device 254:0 100"))
    );
}

#[test]
fn a_healthy_workload_or_host_gets_one_line() {
    let interval = || incidents::of(vec![incidents::row("/web", &[(Field::CpuNs, 300)])]);
    assert_eq!(
        reports(Some("web"), interval()).of_the_workload(false),
        "web is healthy: nothing that was measured held it back (1.00s, with no past to compare with).\n"
    );
    let host = reports(None, interval()).of_the_host(false);
    assert!(host.starts_with("No incident in") && host.lines().count() == 1, "{host}");
}

#[test]
fn the_hosts_answer_fits_100_columns_whatever_the_names() {
    let path = format!("/{}", "長".repeat(120));
    let victim = incidents::behind(incidents::row(&path, &[(Field::CpuNs, 300)]), "/audio", 700);
    let text = reports(None, incidents::of(vec![victim])).of_the_host(true);
    assert_eq!(text.matches('長').count() % 120, 0);
    assert!(text.lines().all(|line| textwrap::core::display_width(line) <= 100), "{text}");
}

#[test]
fn each_kind_of_incident_matches_its_golden_file() {
    let interval = incidents::interval();
    let texts = interval.rows.iter().map(|row| text(&row.workload.id(), interval.clone()));
    let host = reports(None, interval.clone()).of_the_host(false);
    assert_golden("why-incidents.txt", &format!("{host}\n{}", String::from_iter(texts)));
}
