//! Which workloads `diff` matches, and which a name means to `why`. The data is from the minute
//! 29969880 after the epoch.

use std::time::Duration;

use cgmeter_testing::history::{busy, interval, period};
use cgmeter_testing::sample::{cgroup, with_attributes};

use super::*;

/// Makes a workload of `/PATH`, `docker:NAME` or `POD[/CONTAINER][ in NAMESPACE]`.
fn workload(text: &str) -> Arc<Workload> {
    if text.starts_with('/') {
        return cgroup(text);
    }
    if let Some(name) = text.strip_prefix("docker:") {
        return with_attributes(&format!("/docker/id-of-{name}"), &[("container.name", name)]);
    }
    let (text, namespace) = text.split_once(" in ").unwrap_or((text, "shop"));
    let (pod, container) = text.split_once('/').unwrap_or((text, "app"));
    let names = [
        ("k8s.namespace.name", namespace),
        ("k8s.pod.name", pod),
        ("k8s.container.name", container),
    ];
    with_attributes(&format!("/kubepods/uid-of-{namespace}-{pod}/id"), &names)
}

/// The names under which `diff` reports that `before` gave way to a busier `after`.
fn names_in_diff(before: &str, after: &str) -> Vec<String> {
    let mut sides = [period(0, 100), period(100, 200)].map(|period| Side::new(period, None));
    for at in 0..10 {
        sides[0].add_interval(&interval(at, vec![busy(&workload(before), 0.2, None)]));
        sides[1].add_interval(&interval(10 + at, vec![busy(&workload(after), 0.8, None)]));
    }
    let changed = Comparison::of(sides.each_ref()).unwrap().changed;
    changed.iter().map(|workload| workload.name.to_string()).collect()
}

/// A name of this length. Kubernetes keeps 58 characters before a pod's random five.
fn long(length: usize) -> String {
    "monitoring-stack-for-the-european-storefront-exporter-operator"[..length].to_owned()
}

#[test]
fn the_runs_of_one_workload_are_matched() {
    let mut wrong = Vec::new();
    let mut check = |before: &str, after: &str, expected: &str| {
        let names = names_in_diff(before, after);
        if names != [expected] {
            wrong.push(format!("{before} and {after} gave {names:?}"));
        }
    };
    for (before, after, owner) in [
        ("cart-6c9d7f5b84-k7w2n", "cart-f5d8c96b7-zzz99", "cart"),
        ("cart-2-6c9d7f5b84-k7w2n", "cart-2-f5d8c96b7-zzz99", "cart-2"),
        ("node-exporter-k7w2n", "node-exporter-bq5vt", "node-exporter"),
        ("relay-tcp8888-k7w2n", "relay-tcp8888-bq5vt", "relay-tcp8888"),
        ("vault-1", "vault-1", "vault-1"),
        ("sweep-29969820-k7w2n", "sweep-29969881-bq5vt", "sweep"),
        ("sweep-29969820-3-k7w2n", "sweep-29969881-3-bq5vt", "sweep-3"),
        ("etl-p4m8d-sort-3318207465", "etl-hwrtz-sort-871002934", "etl-sort"),
        ("etl-p4m8d-https-3318207465", "etl-9vvbc-https-871002934", "etl-https"),
        ("etl-1798189200-sort-3318207465", "etl-1798192800-sort-871002934", "etl-sort"),
        ("rank-0c41d7a2acb31f02-exec-4", "rank-e97a10a2acb4770e-exec-17", "rank-exec"),
        ("rank-0c41d7a2acb31f02-driver", "rank-e97a10a2acb4770e-driver", "rank-driver"),
        ("crm-sync-u3e0kd7a", "crm-sync-5io81yqe", "crm-sync"),
        (
            "thumbs-00007-deployment-6c9d7f5b84-k7w2n",
            "thumbs-00008-deployment-f5d8c96b7-zzz99",
            "thumbs",
        ),
        ("arm-pool-p4m8d-runner-k7w2n", "arm-pool-hwrtz-runner-bq5vt", "arm-pool-runner"),
        (
            "arm-p4m8d-runner-k7w2n-workflow",
            "arm-hwrtz-runner-bq5vt-workflow",
            "arm-runner-workflow",
        ),
        (
            "runner-t1ab9zqe-project-71-concurrent-0-uiekdaoa",
            "runner-t1ab9zqe-project-71-concurrent-3-5io81yqe",
            "runner-t1ab9zqe-project-71",
        ),
    ] {
        check(before, after, &format!("shop/{owner}/app"));
    }
    check("crm-sync-uiekdaoa/base", "crm-sync-pqlmwe42/base", "shop/crm-sync/base");
    for length in 46..=60 {
        let pod = |hash, random| format!("{:.58}{random}", format!("{}-{hash}-", long(length)));
        let expected = format!("shop/{}/app", long(length.min(58)));
        check(&pod("6c9d7f5b84", "k7w2n"), &pod("f5d8c96b7", "zzz99"), &expected);
        check(&pod("566789457b", "k7w2n"), &pod("f5d8c96b7", "zzz99"), &expected);
        if length <= 52 {
            check(&pod("29968440", "k7w2n"), &pod("29969880", "zzz99"), &expected);
        }
    }
    check(
        "docker:web.2.abcdefghij0123456789klmno",
        "docker:web.1.0123456789abcdefghijklmno",
        "web",
    );
    check("docker:web-0b1c2d3e-aaaa-bbbb-cccc-0123456789ab", "docker:web", "web");
    check(
        "docker:runner-t1ab9zqe-project-71-concurrent-0-0c41d7a2acb31f02-build",
        "docker:runner-t1ab9zqe-project-71-concurrent-2-e97a10a2acb4770e-build",
        "runner-t1ab9zqe-project-71-build",
    );
    for instance in [
        "7-10.0.0.1:79-10.0.0.9:50312",
        "7-4106-fd00::1:79-fd00::9:50312",
        "7-8812-0",
        "7-4106-8812_8813-1000",
        "7-4106-unknown",
    ] {
        let after = format!("/a.slice/finger@{instance}.service");
        check("/a.slice/finger@0-::1:79-::1:40000.service", &after, "/a.slice/finger@.service");
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn different_workloads_are_kept_apart() {
    let pairs = [
        ("gate-udp5555-k7w2n", "gate-udp7777-bq5vt"),
        ("gate-tcp88-k7w2n", "gate-tcp99-bq5vt"),
        ("gate-https-k7w2n", "gate-smtps-bq5vt"),
        ("gate-https-6c9d7f5b84-k7w2n", "gate-smtps-f5d8c96b7-bq5vt"),
        ("gate-8080-k7w2n", "gate-9090-bq5vt"),
        ("invoice-73310528-k7w2n", "invoice-73310529-bq5vt"),
        ("invoice-56789456-k7w2n", "invoice-56789457-bq5vt"),
        ("invoice-20261224-k7w2n", "invoice-20261225-bq5vt"),
        ("invoice-1798192801-k7w2n", "invoice-1798192802-bq5vt"),
        ("invoice-u3e0kd7a-k7w2n", "invoice-5io81yqe-bq5vt"),
        ("invoice-3318207465", "invoice-3318207466"),
        ("dump-https-20261224", "dump-https-20261225"),
        ("tenant-48213-deployment-6c9d7f5b84-k7w2n", "tenant-48214-deployment-f5d8c96b7-bq5vt"),
        ("etl-p4m8d-sort-3318207465", "etl-p4m8d-join-871002934"),
        ("rank-0c41d7a2acb31f02-driver", "rank-0c41d7a2acb31f02-exec-1"),
        (
            "runner-ab-project-71-concurrent-0-uiekdaoa",
            "runner-ab-project-72-concurrent-0-5io81yqe",
        ),
        ("vault-0", "vault-1"),
        ("redis-cache", "redis-queue"),
        ("debug-postgres", "debug-rabbitmq"),
        ("debug-worker01", "debug-worker02"),
        ("debug-k8snode1", "debug-k8snode2"),
        ("debug-s3backup", "debug-ec2agent"),
        ("cart-k7w2n", "cart-bq5vt in staging"),
        ("docker:shop-web-1", "docker:shop-web-2"),
        ("/postgresql@15-main.service", "/postgresql@16-main.service"),
        ("/dump@2026-12-24.service", "/dump@2026-12-25.service"),
        ("/worker@1.service", "/worker@2.service"),
        ("/a/finger@7-8812-0.service", "/b/finger@8-8813-0.service"),
    ];
    let merged = pairs.iter().filter(|(before, after)| names_in_diff(before, after).len() != 2);
    let merged: Vec<_> = merged.collect();
    assert!(merged.is_empty(), "{merged:#?}");
}

/// An interval in which only the last of `workloads` is held back.
fn with_the_last_slow(workloads: &[&str]) -> Interval {
    let hog = cgroup("/hog");
    let rows = workloads.iter().map(|text| {
        let behind = (Some(text) == workloads.last()).then_some((&hog, 0.5));
        busy(&workload(text), 0.5, behind)
    });
    interval(0, rows.collect())
}

/// The position in `workloads` of the one that `why` explains. It must be the same live and in a search.
fn explained(query: &str, workloads: &[&str]) -> Result<usize, &'static str> {
    let mut diagnoser = Diagnoser::new(Some(query));
    diagnoser.add_interval(with_the_last_slow(workloads));
    let mut search = Search::new(Some(query), Duration::from_secs(10), Usual::default());
    search.add_interval(with_the_last_slow(workloads));
    search.end_window();
    let answers = [diagnoser.conclude(&Usual::default()), search.conclude()];
    let subjects =
        answers.map(|answer| answer.map(|mut answer| answer.diagnoses.remove(0).subject));
    let [live, searched] = subjects.map(|subject| match subject {
        Ok(subject) => {
            Ok(workloads.iter().position(|text| workload(text) == subject.workload).unwrap())
        }
        Err(NoDiagnosis::Ambiguous { .. }) => Err("several"),
        Err(_) => Err("none"),
    });
    if live == searched { live } else { Err("not the same live and in a search") }
}

#[test]
fn a_workload_is_found_by_the_name_of_its_owner() {
    let cut_in_the_hash = format!("{}-6c9dk7w2n", long(53));
    let cut_in_the_name = format!("{}k7w2n", long(58));
    let cases: [(&str, &[&str], _); _] = [
        ("vault", &["vault-0", "vault-1"], Ok(1)),
        ("vault", &["vault-0/vault", "vault-1/vault"], Ok(1)),
        ("shop/vault", &["vault-0", "vault-0 in staging"], Ok(0)),
        ("vault", &["vault-0", "vault-0 in staging"], Err("several")),
        ("cart", &["cart-6c9d7f5b84-k7w2n", "cart-6c9d7f5b84-bq5vt"], Ok(1)),
        ("cart", &["cart-6c9d7f5b84-k7w2n", "cart-2-f5d8c96b7-bq5vt", "cart-77-zzz99"], Ok(0)),
        (
            "cart",
            &["cart-api-6c9d7f5b84-k7w2n", "cart-2-f5d8c96b7-bq5vt", "cart-postgres"],
            Err("none"),
        ),
        ("cart-6c9d7f5b84", &["cart-6c9d7f5b84-k7w2n", "cart-f5d8c96b7-bq5vt"], Ok(0)),
        (&long(53), &[&cut_in_the_hash], Ok(0)),
        (&long(62), &[&cut_in_the_name], Ok(0)),
        ("sweep", &["sweep-29969820-k7w2n", "sweep-29969880-bq5vt"], Ok(1)),
        ("etl", &["etl-p4m8d-sort-3318207465", "etl-p4m8d-join-871002934"], Ok(1)),
        ("etl-p4m8d", &["etl-p4m8d-sort-3318207465", "etl-hwrtz-sort-871002934"], Ok(0)),
        ("etl-sort", &["etl-p4m8d-sort-3318207465", "etl-p4m8d-join-871002934"], Ok(0)),
        ("rank", &["rank-0c41d7a2acb31f02-driver", "rank-0c41d7a2acb31f02-exec-1"], Ok(1)),
        ("crm-sync", &["crm-sync-u3e0kd7a"], Ok(0)),
        ("crm-sync", &["crm-sync-pqlmwe42"], Ok(0)),
        ("thumbs", &["thumbs-00007-deployment-6c9d7f5b84-k7w2n"], Ok(0)),
        ("thumbs-00007", &["thumbs-00007-deployment-6c9d7f5b84-k7w2n"], Ok(0)),
        ("arm-pool", &["arm-pool-p4m8d-runner-k7w2n"], Ok(0)),
        ("train", &["train-3-k7w2n"], Ok(0)),
        ("invoice", &["invoice-73310528-k7w2n", "invoice-73310529-bq5vt"], Err("several")),
        ("gate", &["gate-udp5555-k7w2n", "gate-udp7777-bq5vt"], Err("none")),
        ("web", &["docker:web.2.abcdefghij0123456789klmno"], Ok(0)),
        ("finger", &["/finger@7-8812-0.service", "/finger@8-8813-0.service"], Ok(1)),
        ("finger@.service", &["/finger@7-8812-0.service"], Ok(0)),
        ("postgresql", &["/postgresql@15-main.service"], Ok(0)),
        (
            "postgresql",
            &["/postgresql@15-main.service", "/postgresql@16-main.service"],
            Err("several"),
        ),
    ];
    let mut wrong = Vec::new();
    for (query, workloads, expected) in cases {
        let found = explained(query, workloads);
        if found != expected {
            wrong.push(format!("{query} among {workloads:?} gave {found:?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
