//! SCRIPT, FUNCTION, and CONFIG SET of a setting that holds for a whole group.
//!
//! Every node of a standalone store must give the same answers to them. So a follower catches up first, and a node of a
//! group that has handed the store on passes them to the group that has it.

use bytes::Bytes;
use shardwright_redis::{commands::args::word, resp::Reply};
use shardwright_replica::Level;

use super::{
    routing::{LONG_WAIT, NO_LEADER, RouteWait, Router, Routing},
    shared::RedisServer,
};
use crate::{
    machine::NOT_HELD,
    pb::{self, peer_reply::Answer, peer_request::Call},
    peers::{call_peer, current_snapshot},
};

pub(super) async fn run(server: &RedisServer, args: &[Bytes]) -> Reply {
    let mut wait = RouteWait::long();
    loop {
        let reply = run_at_holder(server, args, &mut wait).await;
        let came_late = matches!(&reply, Reply::Error(error) if error.ends_with(NOT_HELD));
        if !came_late || !wait.until_change(&server.node).await {
            return reply;
        }
    }
}

async fn run_at_holder(server: &RedisServer, args: &[Bytes], wait: &mut RouteWait) -> Reply {
    let node = &*server.node;
    while node.settings.standalone && node.replica.level() >= Level::THREE && word(&args[1]) != "kill" {
        let routing = Router::default().route(node, &node.published.latest().state, 0);
        match routing {
            Routing::Elsewhere(peer) if peer.group != *node.settings.group => {
                let call = Call::RunOnScripts(pb::transaction::Call { args: args.to_vec() });
                match call_peer(node, &peer.group, &peer.node.address, call, LONG_WAIT).await {
                    Ok(Ok(Answer::Reply(reply))) => return reply.into(),
                    Ok(refusal) => return Reply::Error(format!("ERR {}", refusal.err().unwrap_or_default())),
                    // The others are safe to repeat.
                    Err(error) if word(&args[0]) == "function" => {
                        return Reply::Error(format!("UNKNOWN it may or may not have taken effect: {error}"));
                    }
                    Err(_) => {}
                }
            }
            Routing::Here | Routing::Elsewhere(_) if current_snapshot(node).await.is_some() => break,
            Routing::Refuse(error) => return error,
            _ => {}
        }
        if !wait.until_change(node).await {
            return Reply::error(NO_LEADER);
        }
    }
    server.dispatcher.scripts().run(args).await
}
