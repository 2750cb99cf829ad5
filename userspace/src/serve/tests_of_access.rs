//! Who gets processes and stacks, and where a reader's token may go.

use std::fs;
use std::io::Read;
use std::path::Path;

use cgmeter_diagnose::Diagnoser;
use cgmeter_model::{Field, Source, SourceState, SourceStatus, ThreadTime};
use cgmeter_store::{Access, Archive, Credential, Location, RemoteAgent, Token};
use cgmeter_testing::incidents;
use http::header::{AUTHORIZATION, LOCATION};
use serde_json::Value;

use super::tests::{
    TOKEN, block_on, client, given, mock, read_all, recorded, serve, serve_behind, token,
};
use super::*;
use crate::token_file;
use crate::view::{Format, Printer, why};

/// Every secret has this in it.
const PLANTED: &str = "xyzzy";
const SECRETS: [&str; 6] =
    ["xyzzy-comm", "xyzzy-thread", "xyzzy_stack", "xyzzy note", "xyzzy pmu", "xyzzy socket"];

fn with_secrets() -> Interval {
    let [comm, name, function, note, no_progress, detail] = SECRETS.map(String::from);
    let mut interval = incidents::interval();
    interval.rows[0].details.processes[0].comm = comm;
    interval.rows[0].details.findings_mut().stack = vec![function];
    let threads = ThreadTime { name, call: None, is_for_another: false, ns: 1 };
    interval.rows[0].details.replies.get_or_insert_default().threads.push(threads);
    interval.late_rows.push(interval.rows[0].clone());
    interval.health.notes.push(note);
    interval.health.no_progress = Some(no_progress);
    let source = Source::Libvirt;
    interval.health.sources.push(SourceStatus {
        source,
        state: SourceState::Down,
        detail,
        dropped: 0,
    });
    interval
}

/// The body, and all that unpacks from any place in it that looks like the start of gzip or of zstd.
fn unpacked(body: &[u8]) -> String {
    let mut all = body.to_vec();
    for at in (0..body.len()).filter(|at| body[*at..].starts_with(b"\x1f\x8b\x08")) {
        let _ = flate2::read::GzDecoder::new(&body[at..]).read_to_end(&mut all);
    }
    let gunzipped = all.clone();
    for at in (0..gunzipped.len()).filter(|at| gunzipped[*at..].starts_with(b"\x28\xb5\x2f\xfd")) {
        let _ = zstd::Decoder::new(&gunzipped[at..]).unwrap().single_frame().read_to_end(&mut all);
    }
    String::from_utf8_lossy(&all).into_owned()
}

async fn text_of(agent: &reqwest::Url, route: &str, token: Option<&str>) -> String {
    let mut request = client().get(agent.join(route).unwrap());
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    unpacked(&request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap())
}

fn has_processes(intervals: &[Interval]) -> bool {
    intervals.iter().flat_map(Interval::all_rows).any(|row| !row.details.processes.is_empty())
}

#[test]
fn only_the_token_gets_processes_stacks_and_free_text_from_any_route() {
    let intervals = [with_secrets()];
    let folder = recorded(&intervals);
    block_on(async {
        let url = serve(&intervals, Some(Recording::at(folder.path()))).await;
        for route in history::ROUTES.into_iter().chain(["/metrics", "/healthz", "/challenge", "/"])
        {
            assert!(!text_of(&url, route, None).await.contains(PLANTED), "{route}");
        }
        for route in ["/history/v1", "/history/v1/recording"] {
            let text = text_of(&url, route, Some(TOKEN)).await;
            assert!(SECRETS.iter().all(|secret| text.contains(secret)), "{route}");
        }
        assert!(text_of(&url, "/history", Some(TOKEN)).await.contains(SECRETS[0]));
        let json = text_of(&url, "/history", None).await;
        assert!(json.contains(r#""processes":null"#) && !json.contains(r#""pid""#), "{json}");
        assert!(json.contains("a warning about the figures, which needs"), "{json}");
    });
}

#[test]
fn why_a_recording_cannot_be_read_needs_the_token() {
    let folder = tempfile::Builder::new().prefix(PLANTED).tempdir().unwrap();
    fs::write(folder.path().join("part-000007.cgmeter"), "This is not an SQLite database.")
        .unwrap();
    block_on(async {
        let url = serve(&[incidents::interval()], Some(Recording::at(folder.path()))).await;
        for route in ["/history/v1/extent", "/history/v1/recording"] {
            assert!(text_of(&url, route, Some(TOKEN)).await.contains("part-000007"), "{route}");
            let text = text_of(&url, route, None).await;
            assert!(!text.contains("part-000007") && !text.contains(PLANTED), "{text}");
            assert!(text.contains("token"), "{text}");
        }
    });
}

#[test]
fn a_released_recording_loses_its_processes_and_keeps_its_figures() {
    let path = Path::new("released/version-1.cgmeter");
    let (whole, public) = block_on(async {
        let url = serve(&[], Some(Recording::at(path))).await;
        let whole = read_all(Location::Path(path.into())).await;
        (whole, read_all(Location::Agent(url, Credential::None)).await)
    });
    assert!(has_processes(&whole) && !has_processes(&public));
    let csv = |intervals: &[Interval]| {
        let mut printer = Printer::new(Format::Csv, 5);
        Vec::from_iter(intervals.iter().map(|interval| printer.render(interval).unwrap()))
    };
    assert_eq!(csv(&whole), csv(&public));
}

fn without_the_token(interval: &Interval) -> Interval {
    block_on(async {
        let url = serve(std::slice::from_ref(interval), None).await;
        read_all(Location::Agent(url, Credential::None)).await.remove(0)
    })
}

fn answer(query: &str, interval: &Interval) -> Value {
    let mut diagnoser = Diagnoser::new(Some(query));
    diagnoser.add_interval(interval.clone());
    why::json_of(diagnoser)
}

/// `/web` waits behind `/shell`, which has one process of this name.
fn behind_a_process(comm: &str, is_real_time: bool) -> Interval {
    let mut shell = incidents::row("/shell", &[(Field::CpuNs, 700)]);
    let real_time_ns = if is_real_time { shell.usage.cpu_ns() } else { 0 };
    shell.details.tasks_mut().real_time_ns = real_time_ns;
    let process = &mut shell.details.processes[0];
    process.comm = comm.to_owned();
    process.real_time_ns = real_time_ns;
    let web = incidents::behind(incidents::row("/web", &[(Field::CpuNs, 100)]), "/shell", 300);
    incidents::of(vec![web, shell])
}

#[test]
fn verdicts_and_culprits_do_not_need_the_token() {
    let mut beside_the_agent = behind_a_process("cgmeter", false);
    let shell = &mut beside_the_agent.rows[1];
    shell.details.tasks_mut().agent_cpu_ns = shell.usage.cpu_ns();
    assert_eq!(answer("web", &beside_the_agent)["verdict"], "none");
    for whole in [incidents::interval(), incidents::slowed(), beside_the_agent] {
        let public = without_the_token(&whole);
        for row in &whole.rows {
            let [expected, got] = [&whole, &public].map(|seen| answer(&row.workload.id(), seen));
            for pointer in
                ["/verdict", "/culprit/cgroup", "/victims", "/evidence/limits", "/advice"]
            {
                assert_eq!(got.pointer(pointer), expected.pointer(pointer), "{got}");
            }
            assert!(got["processes"].is_null() && got["evidence"]["stack"].is_null(), "{got}");
            assert_eq!(got["notes"].to_string().matches("withheld").count(), 1, "{got}");
        }
    }
}

#[test]
fn no_quota_is_advised_for_a_real_time_process_that_was_withheld() {
    let public = without_the_token(&behind_a_process("audio", true));
    for query in ["web", "shell"] {
        let step = answer(query, &public)["next_step"].to_string();
        assert!(step.contains("as it is real-time") && !step.contains("cpu.max"), "{step}");
    }
}

#[test]
fn a_wrong_token_is_refused_unless_it_was_only_found() {
    block_on(async {
        let url = serve(&[incidents::interval()], None).await;
        let wrong = Token::parse("hunter2").unwrap();
        let location = Location::Agent(url.clone(), Credential::Given(wrong.clone()));
        let error = Archive::open(&location).await.err().unwrap().to_string();
        assert!(error.contains("refused the token") && !error.contains("hunter2"), "{error}");
        let read = |token| read_all(Location::Agent(url.clone(), Credential::Found(token)));
        assert!(!has_processes(&read(wrong).await));
        assert!(has_processes(&read(token()).await));
    });
}

#[test]
fn an_agent_without_a_token_withholds_from_everybody() {
    block_on(async {
        let url = serve_behind(Gate::new(None).unwrap(), &[incidents::interval()], None).await;
        for credential in [Credential::None, given(), Credential::Found(token())] {
            let read = read_all(Location::Agent(url.clone(), credential)).await;
            assert!(read[0].health.is_withheld && !has_processes(&read));
        }
    });
}

#[test]
fn an_impostor_gets_neither_a_found_token_nor_a_proof_that_it_can_use() {
    block_on(async {
        let agent = serve(&[with_secrets()], None).await;
        let challenge = text_of(&agent, "/challenge", None).await;
        let overheard = Rc::new(RefCell::new(Vec::new()));
        let log = overheard.clone();
        // It passes on the real agent's challenge.
        let impostor = mock(move |request| {
            log.borrow_mut().extend(request.headers().get(AUTHORIZATION).cloned());
            response("text/plain", iter::once(challenge.clone().into()))
        });
        let reader = RemoteAgent::new(&impostor.await, &Credential::Found(token())).unwrap();
        assert!(reader.extent().await.is_err());

        let proof = overheard.take().remove(0);
        assert!(!proof.to_str().unwrap().contains(TOKEN));
        let replayed = client().get(agent.join("/history").unwrap()).header(AUTHORIZATION, proof);
        let text = unpacked(&replayed.send().await.unwrap().bytes().await.unwrap());
        assert!(text.contains("withheld") && !text.contains(PLANTED), "{text}");
    });
}

#[test]
fn a_redirect_is_not_followed_with_a_token() {
    block_on(async {
        let agent = serve(&[incidents::interval()], None).await;
        let redirector = mock(move |request| {
            let mut response = plain(StatusCode::TEMPORARY_REDIRECT, "");
            let target = agent.join(request.uri().path()).unwrap();
            response.headers_mut().insert(LOCATION, target.as_str().parse().unwrap());
            response
        });
        let url = redirector.await;
        assert!(RemoteAgent::new(&url, &Credential::None).unwrap().extent().await.is_ok());
        let error = RemoteAgent::new(&url, &given()).unwrap().extent().await.unwrap_err();
        assert!(error.to_string().contains("redirects"), "{error}");
    });
}

#[test]
fn a_token_that_is_changed_in_its_file_replaces_the_old_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "old").unwrap();
    let gate = Gate::new(token_file::of_agent(Some(file.path())).unwrap()).unwrap();
    let check = |header| gate.check(header, "127.0.0.1:1".parse().unwrap());
    fs::write(&file, "new").unwrap();
    let period = Duration::from_millis(1);
    let changed = async {
        while check("Bearer new") != Ok(Access::Full) {
            tokio::time::sleep(period).await;
        }
    };
    block_on(async {
        tokio::select! {
            () = gate.follow_file(period) => panic!("the file is not followed"),
            changed = tokio::time::timeout(Duration::from_secs(60), changed) => changed.unwrap(),
        }
    });
    assert_eq!(check("Bearer old"), Err(WrongToken));
}
