//! Nodes that are killed, wiped or damaged.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
};

use futures::future::{join, join_all};
use shardwright_client::Group;
use shardwright_testkit::eventually;

use crate::support::cluster;

#[tokio::test]
async fn killing_the_leader_and_then_every_node_loses_nothing() {
    let mut cluster = cluster(3).await;
    let map = cluster.client.map("default");
    let acknowledged = RefCell::new(BTreeMap::new());
    let is_over = Cell::new(false);
    let writer = async |id: u32| {
        for number in (0..).take_while(|_| !is_over.get()) {
            let group = format!("w{id}-{number}");
            let outcome = map.join([(&group, Group::default())]).await.unwrap();
            assert!(outcome.changed && acknowledged.borrow_mut().insert(outcome.version, group).is_none());
        }
    };
    let progress = async || {
        let goal = acknowledged.borrow().len() + 40;
        eventually("writes go on", async || (acknowledged.borrow().len() >= goal).then_some(())).await;
    };
    let killer = async {
        progress().await;
        let leader = cluster.leader().await;
        cluster.controllers[leader].kill();
        progress().await;
        cluster.controllers[leader].restart();
        progress().await;
        cluster.controllers.iter_mut().for_each(|node| node.kill());
        cluster.controllers.iter_mut().for_each(|node| node.restart());
        progress().await;
        is_over.set(true);
    };
    join(join_all((0..6).map(writer)), killer).await;

    let acknowledged = acknowledged.into_inner();
    let mut history = map.watch(Some(0)).await.unwrap();
    assert_eq!(map.query().await.unwrap().version, acknowledged.len() as u64);
    for (version, group) in acknowledged {
        let event = history.next().await.unwrap();
        assert!(event.version == version && event.delta.joined.contains_key(group.as_str()));
    }
}

#[tokio::test]
async fn a_leader_that_is_stopped_passes_leadership_on_and_a_wiped_node_exits() {
    let mut cluster = cluster(3).await;
    cluster.run("join a").await;
    let leader = cluster.leader().await;
    assert!(cluster.controllers[leader].terminate().await.success());
    cluster.run("join b").await;

    fs::remove_dir_all(cluster.path(&format!("c{}", leader + 1))).unwrap();
    cluster.controllers[leader].restart();
    assert_eq!(cluster.controllers[leader].exited().await.code(), Some(1));
    assert!(cluster.controllers[leader].log().contains("shardwright member replace"));
    cluster.run("join c").await;
}

#[tokio::test]
async fn a_torn_last_record_is_recovered_from_and_earlier_damage_is_not() {
    let mut cluster = cluster(1).await;
    for number in 0..20 {
        cluster.client.map("default").join([(format!("group{number}"), Group::default())]).await.unwrap();
    }
    cluster.controllers[0].kill();
    let files = fs::read_dir(cluster.path("c1/log")).unwrap().map(|entry| entry.unwrap().path());
    let file = files.filter(|path| path.extension().is_some_and(|it| it == "raftlog")).max().unwrap();
    let mut bytes = fs::read(&file).unwrap();
    let end = bytes.iter().rposition(|&byte| byte != 0).unwrap() + 8;
    bytes.copy_within(100..140, end);
    fs::write(&file, &bytes).unwrap();
    cluster.controllers[0].restart();
    assert_eq!(cluster.client.map("default").query().await.unwrap().version, 20);

    cluster.controllers[0].kill();
    let mut bytes = fs::read(&file).unwrap();
    bytes[end / 2..end / 2 + 200].fill(0x55);
    fs::write(&file, &bytes).unwrap();
    cluster.controllers[0].restart();
    assert_eq!(cluster.controllers[0].exited().await.code(), Some(1));
    assert!(cluster.controllers[0].log().contains(file.to_str().unwrap()));
    assert!(fs::read(&file).unwrap() == bytes, "the damaged file was changed");
}
