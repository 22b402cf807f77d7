use async_trait::async_trait;
use messaging_core::bus::{Envelope, Message, Owner, Qos};
use messaging_core::clock::{self, Millis};
use messaging_core::store::{Keeper, Store, Unit, Urgency, Writer};
use messaging_core::{Error, Module, ModuleKind, Refusal, Setup, StoreError, values};
use messaging_testkit::{Embedded, eventually};
use std::sync::Arc;

/// Owns `$echo`, where every message causes the next, and rings stored alarms.
struct Probe;

#[derive(Default)]
struct ProbeKeeper {
    loads: usize,
    echoes: usize,
}

impl Owner for Probe {}

impl Module for Probe {
    const NAME: &'static str = "probe";
    const PREFIXES: &'static [&'static str] = &["$echo"];
    type Config = serde::de::IgnoredAny;

    fn build(_: Self::Config, setup: &mut Setup) -> Arc<Self> {
        setup.add_keeper(ProbeKeeper::default());
        setup.own::<ProbeKeeper>("$echo", Arc::new(Probe));
        Arc::new(Probe)
    }
}

#[async_trait]
impl Keeper for ProbeKeeper {
    async fn resume(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.loads += 1;
        unit.db.script("CREATE TABLE IF NOT EXISTS probe (id BIGINT PRIMARY KEY, due_at BIGINT, note TEXT)").await
    }

    async fn request(&mut self, unit: &mut Unit, _: &Arc<Envelope>) -> Result<(), Error> {
        self.echoes += 1;
        unit.publish(Envelope::new(Message::new("$echo", b"", Qos::AtLeastOnce), None));
        Ok(())
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        unit.db.execute("UPDATE probe SET note = 'rang', due_at = NULL WHERE due_at <= ?", values![now]).await?;
        unit.db.fetch_number("SELECT min(due_at) FROM probe", []).await
    }
}

async fn start(extra: &str) -> (Embedded, Store) {
    let daemon = Embedded::start(&[ModuleKind::of::<Probe>()], extra).await;
    let store = daemon.context().store.clone();
    (daemon, store)
}

async fn insert(writer: &mut Writer, due_at: Option<Millis>) -> Result<i64, Error> {
    let id = writer.unit.next_id();
    writer.unit.db.execute("INSERT INTO probe (id, due_at) VALUES (?, ?)", values![id, due_at]).await?;
    due_at.into_iter().for_each(|time| writer.unit.wake_at::<ProbeKeeper>(time));
    Ok(id)
}

fn add_row(store: &Store) -> impl Future<Output = Result<i64, Error>> + use<> {
    store.write(0, |writer| Box::pin(insert(writer, None)))
}

#[tokio::test]
async fn queued_units_share_commits_and_get_ids_in_order() {
    let (daemon, store) = start("").await;
    let before = store.commits();
    let units: Vec<_> = (0..500).map(|_| add_row(&store)).collect();
    let ids = futures_util::future::try_join_all(units).await.unwrap();
    assert!(ids.is_sorted_by(|a, b| a < b));
    assert!(store.commits() - before < 250);
    assert_eq!(daemon.count("SELECT count(*) FROM probe").await, 500);
}

#[tokio::test]
async fn ids_are_not_used_again_after_a_delete_and_a_restart() {
    let (daemon, store) = start("").await;
    let first = add_row(&store).await.unwrap();
    daemon.execute("DELETE FROM probe").await;
    let daemon = daemon.restart("").await;
    assert!(add_row(&daemon.context().store).await.unwrap() > first);
}

#[tokio::test]
async fn a_refusal_fails_only_its_own_unit() {
    let (daemon, store) = start("").await;
    let before = add_row(&store);
    let refused = store.write(0, |_| Box::pin(async { Err::<(), _>(Refusal::invalid("no").into()) }));
    let after = add_row(&store);
    assert!(matches!(tokio::join!(before, refused, after), (Ok(_), Err(Error::Refused(_)), Ok(_))));
    assert_eq!(daemon.count("SELECT count(*) FROM probe").await, 2);
}

#[tokio::test]
async fn a_failure_or_a_panic_undoes_its_commit_and_reloads() {
    let (daemon, store) = start("").await;
    for panics in [false, true] {
        let failed = store.write(0, move |writer| {
            Box::pin(async move {
                insert(writer, None).await?;
                writer.unit.after_commit(|| std::process::abort());
                assert!(!panics, "this panic is part of the test");
                Ok(writer.unit.db.script("SELECT * FROM missing").await?)
            })
        });
        let behind = add_row(&store);
        assert!(matches!(tokio::join!(failed, behind), (Err(Error::Store(_)), Err(Error::Store(_)))));
        eventually("the store to recover", async || store.problem().is_none()).await;
    }
    let loads = store.write(0, |writer| Box::pin(async { Ok(writer.keeper::<ProbeKeeper>().0.loads) }));
    assert_eq!(loads.await.unwrap(), 3);
    add_row(&store).await.unwrap();
    assert_eq!(daemon.count("SELECT count(*) FROM probe").await, 1);
}

#[tokio::test]
async fn a_unit_that_may_wait_is_committed_with_the_next_or_at_the_stop() {
    let (daemon, store) = start("store.flush_interval = '1h'").await;
    let add_lazily = || store.submit(0, Urgency::Soon, |writer| Box::pin(insert(writer, None)), drop);
    add_lazily();
    assert_eq!(daemon.count("SELECT count(*) FROM probe").await, 0);
    add_row(&store).await.unwrap();
    assert_eq!(daemon.count("SELECT count(*) FROM probe").await, 2);
    add_lazily();
    assert_eq!(daemon.restart("").await.count("SELECT count(*) FROM probe").await, 3);
}

#[tokio::test]
async fn deadlines_fire_when_due_and_survive_a_restart() {
    let (daemon, store) = start("").await;
    for delay in [20, 1500, 3_600_000] {
        store.write(0, move |writer| Box::pin(insert(writer, Some(clock::now() + delay)))).await.unwrap();
    }
    let rang = "SELECT count(*) FROM probe WHERE note = 'rang'";
    eventually("the first alarm", async || daemon.count(rang).await >= 1).await;
    let daemon = daemon.restart("").await;
    eventually("the second alarm", async || daemon.count(rang).await == 2).await;
    assert_eq!(daemon.count("SELECT count(*) FROM probe WHERE due_at IS NOT NULL").await, 1);
}

#[tokio::test]
async fn batches_of_any_size_keep_their_values_and_nulls() {
    let (_daemon, store) = start("").await;
    let expected = Vec::from_iter((0..1365i64).map(|id| (id, (id % 3 > 0).then(|| format!("'?' $1 {{rows}} ü {id}")))));
    let rows = expected.iter().map(|(id, note)| values![*id, note.clone()]).collect();
    let sql = "INSERT INTO probe (id, note) VALUES {rows}";
    let inserted =
        store.write(0, move |writer| Box::pin(async move { Ok(writer.unit.db.execute_batch(sql, rows).await?) }));
    assert_eq!(inserted.await.unwrap(), 1365);
    let found = store.read().await.unwrap().fetch_all("SELECT id, note FROM probe ORDER BY id", []).await;
    assert_eq!(found.ok(), Some(expected));
}

#[tokio::test]
async fn a_chain_of_added_publishes_stops_after_eight_hops() {
    let (daemon, store) = start("").await;
    daemon.call("POST", "publish/$echo", "").await.ok();
    let echoes = store.write(0, |writer| Box::pin(async { Ok(writer.keeper::<ProbeKeeper>().0.echoes) }));
    assert_eq!(echoes.await.unwrap(), 1 + 8);
}

#[tokio::test]
async fn fifty_publishers_with_readers_and_an_admin_see_no_error() {
    let (daemon, _) = start("").await;
    let daemon = &daemon;
    let publishers = (0..50).map(async |publisher| {
        for number in 0..20 {
            daemon.call("POST", &format!("publish/load/{publisher}/{number}?retain=true"), "x").await.ok();
            daemon.call("POST", &format!("publish/chaff/{publisher}/{number}?retain=true&ttl=0"), "x").await.ok();
        }
    });
    let others = async {
        for round in 0..20 {
            daemon.get("retained?filter=load/%23").await;
            daemon.call("DELETE", "retained?filter=chaff/%23", ()).await.ok();
            daemon.add_user(&format!("user{round}"), "device").await;
            daemon.get("status").await;
        }
    };
    tokio::join!(futures_util::future::join_all(publishers), others);
    let all = daemon.get("retained?filter=load/%23&limit=1000").await;
    assert_eq!((all["items"].as_array().unwrap().len(), all["next"].as_str()), (1000, None));
    eventually("expired messages to go", async || daemon.count("SELECT count(*) FROM retained").await == 1000).await;
}
