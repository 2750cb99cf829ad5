//! What clients may cost, and that one kind cannot crowd out another. Every bound here holds however
//! slow the machine is.

use std::io::Write;

use cgmeter_store::{Credential, RemoteAgent};
use http::header::RETRY_AFTER;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::yield_now;

use cgmeter_collect::stopwatch::thread_cpu_time;

use super::budget::Budget;
use super::tests::{block_on, mock, serve};
use super::*;

#[test]
fn long_answers_together_get_no_more_than_the_share() {
    const SHARE: f64 = 0.4;
    let answer = || async {
        for _ in 0..55 {
            let until = thread_cpu_time() + Duration::from_millis(1);
            while thread_cpu_time() < until {}
            yield_now().await;
        }
    };
    let budget = Budget::new(SHARE, Duration::from_millis(1));
    let began = Instant::now();
    let cpu_time_before = thread_cpu_time();
    block_on(async {
        tokio::join!(budget.pace(answer()), budget.pace(answer()), budget.pace(answer()))
    });
    let share = (thread_cpu_time() - cpu_time_before).div_duration_f64(began.elapsed());
    assert!(share < SHARE, "{share}");
}

#[test]
fn what_is_spent_beyond_the_savings_is_owed() {
    let budget = Budget::new(0.001, Duration::from_secs(1));
    assert!(budget.is_full());
    budget.spend(Duration::from_millis(900));
    assert!(!budget.is_full() && budget.time_in_debt().is_zero());
    budget.spend(Duration::from_millis(600));
    assert!((400..=500).contains(&budget.time_in_debt().as_secs()));
}

#[test]
fn a_client_that_loops_on_the_metrics_spends_nobody_else_s_budget() {
    let budgets = ClientBudgets::default();
    let address = Ipv4Addr::LOCALHOST.into();
    let looper = Client { address, wants_metrics: true, is_scraper: false };
    budgets.of(looper).spend(Duration::from_secs(3600));
    let scraper = Client { is_scraper: true, ..looper };
    let probe = Client { wants_metrics: false, ..looper };
    let remote = Client { address: Ipv6Addr::LOCALHOST.into(), ..looper };
    assert!([scraper, probe, remote].into_iter().all(|other| budgets.of(other).is_full()));
    assert!(!budgets.of(looper).time_in_debt().is_zero());
}

#[test]
fn a_flood_of_readers_does_not_close_a_scraper_s_connection() {
    block_on(async {
        let address = serve(&[], None).await.socket_addrs(|| None).unwrap()[0];
        let mut scraper = TcpStream::connect(address).await.unwrap();
        scraper.write_all(b"GET /metrics HTTP/1.0\r\n").await.unwrap();
        // They all fit in the listener's backlog, so the server meets them at once.
        let mut readers = Vec::new();
        for _ in 0..100 {
            let mut reader = std::net::TcpStream::connect(address).unwrap();
            reader.write_all(b"GET /history HTTP/1.0\r\nAuthorization: Bearer x\r\n\r\n").unwrap();
            readers.push(reader);
        }
        // Once a later connection has been answered, the server has accepted them all.
        let mut probe = TcpStream::connect(address).await.unwrap();
        probe.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await.unwrap();
        probe.read_u8().await.unwrap();

        scraper.write_all(b"\r\n").await.unwrap();
        let mut page = String::new();
        scraper.read_to_string(&mut page).await.unwrap();
        assert!(page.contains("target_info"), "{page}");
    });
}

#[test]
fn a_reader_comes_back_when_it_is_told_to_and_asks_for_the_same_start() {
    block_on(async {
        let asked = Rc::new(RefCell::new(Vec::new()));
        let log = asked.clone();
        let busy_at_first = mock(move |request| {
            let seconds = request.uri().query().unwrap().strip_prefix("since=").unwrap();
            log.borrow_mut().push(seconds.parse::<f64>().unwrap());
            if log.borrow().len() > 1 {
                return plain(StatusCode::OK, "");
            }
            let mut response = plain(StatusCode::TOO_MANY_REQUESTS, "");
            response.headers_mut().insert(RETRY_AFTER, 2.into());
            response
        });
        let reader = RemoteAgent::new(&busy_at_first.await, &Credential::None).unwrap();
        assert!(reader.since(Duration::from_secs(60)).await.is_ok());
        let asked = asked.take();
        assert!(asked.len() == 2 && asked[0] == 60.0 && asked[1] >= 62.0, "{asked:?}");
    });
}
