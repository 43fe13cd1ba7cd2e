//! Uses every public item that release 0.3 added to the Rust client. Never change this file: it stands for users'
//! programs.

use std::time::Duration;

use shardwright_client::*;

struct Growing;

impl Shards for Growing {
    async fn acquire(&self, Order { shard, shards, parent, .. }: &Order) -> Result<(), BoxError> {
        assert!(Some(*shard) < *shards && parent.is_none_or(|parent| parent == shard / 2));
        Ok(())
    }

    async fn release(&self, _: &Order) -> Result<(), BoxError> {
        Ok(())
    }

    fn grows(&self) -> bool {
        true
    }

    async fn grow(&self, growth: Growth) -> Result<(), BoxError> {
        assert_eq!((growth.from, growth.to, growth.factor()), (2, 4, 2));
        assert_eq!((growth.children(1), growth.parent(3)), (2..4, 1));
        Ok(())
    }
}

pub async fn run(client: &Client) -> Result<(), BoxError> {
    let limit = Duration::from_secs(60);
    client.create_map(NewMap::new("grown", 2, Mode::Leased)).await?;
    let (map, router) = (client.map("grown"), client.map("grown").router().await?);
    let builder = Worker::builder(map.clone(), "a").label("size", "big").shards(2).restored(false);
    let worker = builder.start(Growing).await?;
    let guard: Guard = router.call("key", limit, |_: Route| worker.wait_guard("key", limit)).await?;
    assert!(guard.is_valid() && !guard.is_recalled() && worker.is_attached() && !worker.held().is_empty());
    drop(guard);

    let rule = Rule::on(["0"]).require(Name::new("size")?, Name::new("big")?).preferred();
    map.apply(Batch::new().add_rule("big", &rule).label("a", [("disk", "ssd")])).await?;
    let Config { rules, groups, .. } = map.query().await?;
    let labels: &Labels = &groups["a"].labels;
    assert!(
        rules["big"].prefer && !rules["big"].apart && labels.len() == 2 && Rule::on(["0-1"]).apart().apart
    );
    map.apply(Batch::new().remove_rule("big")).await?;
    assert_eq!(map.apply(Batch::new().grow(4)).await?.delta.growth.map(|it| it.to), Some(4));

    let Status { problems, groups, map: MapInfo { grown_from, .. }, .. } = map.settled().await?;
    assert!(problems.iter().all(|it: &Problem| !it.unhealthy) && groups[0].contact == Contact::Live);
    assert_eq!(Vec::from_iter(grown_from.into_values()), [2]);
    assert!(map.history(None, Some(0)).await?.holders.iter().any(|it: &HolderChange| it.epoch > 0));
    let Cluster { archive, members, is_lone_store, .. } = client.cluster().await?;
    let window = archive
        .map(|Archive { window, .. }| window.iter().map(|it: &Span| it.to_ms - it.from_ms).sum::<u64>());
    assert!(window.is_none() && members[0].repaired_at_ms.is_none() && !is_lone_store);
    Ok(worker.leave().await?)
}
