//! Node identity, and changes of members.

use std::{sync::Arc, time::Duration};

use shardwright_client::{Error, Group};
use shardwright_proto::v1::{
    Cluster as Members, MembersRequest,
    members_request::{Change, Node, Replace},
};
use shardwright_replica::{
    Fault, MemberChange, MemberError, Origin,
    backup::{Restore, Source},
    disk::{Disk, MemoryDisk},
};
use shardwright_sim::{Cluster, Process, simulate};

use crate::sleep_ms;

/// With the patience of the command line.
async fn change(cluster: &Cluster, change: Change) -> Result<Members, Error> {
    let request = MembersRequest { change: Some(change) };
    let patience = Duration::from_secs(15);
    cluster.client.transport().call_within(request, patience, patience * 4).await
}

fn node(id: u64) -> Node {
    Node { id, address: format!("c{id}:7400") }
}

pub async fn transfer_to(cluster: &Cluster, name: &str) {
    change(cluster, Change::TransferLeader(name[1..].parse().unwrap())).await.unwrap();
    assert_eq!(cluster.leader("c").await, name);
}

async fn voters(cluster: &Cluster) -> Vec<u64> {
    sleep_ms(200).await;
    cluster
        .client
        .cluster()
        .await
        .unwrap()
        .members
        .iter()
        .filter(|member| member.voter)
        .map(|member| member.id)
        .collect()
}

#[test]
fn a_wiped_node_does_not_vote_and_says_how_to_replace_it() {
    simulate(1, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        let map = cluster.client.map("default");
        map.join([("a", Group::default())]).await.unwrap();
        cluster.install("c", 2, cluster.machine("c2").settings.origin).await;
        let wiped = cluster.machine("c2");
        let fault = wiped.node().failed().await;
        assert!(matches!(fault, Fault::Wiped(2)) && fault.to_string().contains("member replace 2"));

        // Even if it is left running, it is no help in an election.
        map.join([("b", Group::default())]).await.unwrap();
        let leader = cluster.leader("c").await;
        cluster.crash(&leader);
        sleep_ms(3000).await;
        assert_eq!((cluster.client.cluster().await.unwrap().leader, wiped.disk.log_marks()), (None, None));

        cluster.restart(&leader).await;
        cluster.install("c", 4, Origin::Learner).await;
        change(&cluster, Change::Replace(Replace { old: 2, new: Some(node(4)) })).await.unwrap();
        assert_eq!(voters(&cluster).await, [1, 3, 4]);
        cluster.assert_replicas_agree("c").await;
    });
}

#[test]
fn a_node_of_another_cluster_at_a_members_address_is_left_alone() {
    simulate(2, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        transfer_to(&cluster, "c1").await;
        cluster.install("c", 3, Origin::Alone).await;
        sleep_ms(1000).await;
        let stranger = cluster.machine("c3");
        let state = || {
            (
                stranger.disk.log_marks(),
                stranger.disk.view().scan(&[0], &[255]).map(Result::unwrap).collect::<Vec<_>>(),
            )
        };
        let before = state();
        let ours = shardwright_client::Client::builder(["c1:7400"])
            .host(shardwright_sim::Process::new(&world, "us").host());
        let ours = ours.build().unwrap();
        ours.map("default").join([("a", Group::default())]).await.unwrap();
        sleep_ms(2000).await;
        assert_eq!(state(), before);
        assert_eq!(ours.cluster().await.unwrap().members[2].reachable, Some(false));
    });
}

#[test]
fn a_cluster_grows_from_one_node_and_refuses_to_lose_its_quorum() {
    simulate(3, async |world| {
        let cluster = Cluster::start(&world, 1).await;
        cluster.client.map("default").join([("a", Group::default())]).await.unwrap();
        assert!(change(&cluster, Change::Remove(1)).await.unwrap_err().message.contains("last voter"));
        assert!(change(&cluster, Change::Add(node(2))).await.unwrap_err().message.contains("cannot reach"));
        for id in [2, 3] {
            cluster.install("c", id, Origin::Learner).await;
            change(&cluster, Change::Add(node(id))).await.unwrap();
        }
        cluster.assert_replicas_agree("c").await;

        cluster.crash("c3");
        sleep_ms(1000).await;
        assert!(change(&cluster, Change::Remove(2)).await.unwrap_err().message.contains("lose the quorum"));
        cluster.restart("c3").await;
        sleep_ms(1000).await;
        transfer_to(&cluster, "c2").await;
        change(&cluster, Change::Remove(2)).await.unwrap();
        assert_eq!(voters(&cluster).await, [1, 3]);
    });
}

#[test]
fn a_new_member_of_a_restored_cluster_gets_the_restored_rows_from_whichever_node_leads() {
    simulate(1, async |world| {
        let cluster = Cluster::start(&world, 3).await;
        cluster.client.map("default").join([("a", Group::default())]).await.unwrap();
        let survivor = cluster.machine(&cluster.leader("c").await).disk.copy();
        let Origin::Founders(founders) = cluster.machine("c1").settings.origin else { unreachable!() };
        for id in 1..=3 {
            let (host, disk) = (Process::new(&world, "restore").host(), MemoryDisk::default());
            let (source, target) = (Source::Node(Arc::new(survivor.copy())), Arc::new(disk.clone()));
            let founders = founders.clone();
            shardwright_controller::restore(Restore { host, source, target, id, founders }).unwrap();
            cluster.roll_back(&format!("c{id}"), &disk);
        }
        for name in cluster.names("c") {
            cluster.restart(&name).await;
        }

        let first = cluster.leader("c").await;
        cluster.install("c", 4, Origin::Learner).await;
        let leader = cluster.machine(&first);
        let adding = leader.node().change_members(MemberChange::Add(4, "c4:7400".to_owned()));
        let cut_off = async {
            sleep_ms(8).await;
            world.separate("c4", "*");
        };
        assert!(matches!(futures::join!(adding, cut_off).0, Err(MemberError::Unfinished(_))));
        cluster.crash(&first);
        world.heal();
        change(&cluster, Change::Add(node(4))).await.unwrap();
        cluster.restart(&first).await;
        cluster.assert_replicas_agree("c").await;
    });
}
