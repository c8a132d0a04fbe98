use nccl_loopback::NET_PLUGIN as NET;
use nccl_loopback::abi::{ADDRESS_BYTES, MAX_REQUESTS, Status};

use crate::calls::{Network, accept, receive, send, test, until};
use crate::gpu::Buffer;

#[test]
fn messages_of_any_size_arrive_in_order_whichever_is_tested_first() {
    let network = Network::new();
    let (sender, receiver) = network.pair();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let sizes = [0, 1, 7, 8, 4096, 1 << 20].map(|most| random.usize(most / 2..=most));
        let sent = sizes.map(|bytes| Buffer::random(bytes, random.u64(..)));
        let received = sizes.map(|bytes| Buffer::zeroed(bytes + 3));
        let mut requests = Vec::new();
        for (sent, received) in sent.iter().zip(&received) {
            requests.push((send(sender, sent).unwrap(), sent.bytes));
            requests.push((receive(receiver, received).unwrap(), sent.bytes));
        }
        until(|| {
            random.shuffle(&mut requests);
            requests
                .retain(|&(it, bytes)| test(it).inspect(|it| assert_eq!(*it, Ok(bytes))).is_none());
            requests.is_empty().then_some(())
        });
        for (sent, received) in sent.iter().zip(&received) {
            assert!(received.read() == [sent.read(), vec![0; 3]].concat());
        }
    }
}

#[test]
fn nothing_waits_for_a_stopped_peer() {
    let network = Network::new();
    let (listener, address) = network.listen();
    assert_eq!(accept(listener), None);
    let sender = network.connect(&address).unwrap();
    let data = Buffer::zeroed(64 << 20);
    for _ in 0..MAX_REQUESTS {
        assert_eq!(test(send(sender, &data).unwrap()), None);
    }
    assert!(send(sender, &data).unwrap().is_null(), "the queue is full");
    assert_eq!((NET.close_send)(sender), Status::Success);
    assert_eq!(test(receive(network.pair().1, &data).unwrap()), None);
}

#[test]
fn what_was_sent_before_closing_arrives_and_only_then_is_the_peer_gone() {
    let network = Network::new();
    let (listener, address) = network.listen();
    let sender = network.connect(&address).unwrap();
    let (sent, received) = (Buffer::random(1000, 2), Buffer::zeroed(1000));
    assert_eq!(test(send(sender, &sent).unwrap()), Some(Ok(1000)));
    assert_eq!((NET.close_send)(sender), Status::Success);

    let receiver = accept(listener).unwrap();
    let [first, second] = [(); 2].map(|()| receive(receiver, &received).unwrap());
    assert_eq!(until(|| test(second)), Err(Status::RemoteError));
    assert_eq!(test(first), Some(Ok(1000)));
    assert_eq!(received.read(), sent.read());
}

#[test]
fn an_oversized_message_writes_nothing_and_fails_both_ends() {
    let network = Network::new();
    let (sender, receiver) = network.pair();
    let (sent, received) = (Buffer::random(9, 3), Buffer::zeroed(8));
    assert_eq!(test(send(sender, &sent).unwrap()), Some(Ok(9)));
    let request = receive(receiver, &received).unwrap();
    assert_eq!(test(request), Some(Err(Status::InvalidUsage)));
    assert_eq!(received.word(0), 0);
    assert_eq!(
        test(send(sender, &sent).unwrap()),
        Some(Err(Status::RemoteError))
    );
}

#[test]
fn wrong_arguments_are_errors() {
    let network = Network::new();
    let (sender, receiver) = network.pair();
    let (data, huge) = (Buffer::zeroed(8), Buffer::zeroed((1 << 30) + 1));
    assert_eq!(send(sender, &huge), Err(Status::InvalidArgument));
    assert_eq!(send(receiver, &data), Err(Status::InvalidArgument));
    assert_eq!(receive(sender, &data), Err(Status::InvalidArgument));
    assert_eq!(
        network.connect(&[0; ADDRESS_BYTES]),
        Err(Status::InvalidUsage)
    );

    let request = send(sender, &data).unwrap();
    assert_eq!(test(request), Some(Ok(8)));
    assert_eq!(test(request), Some(Err(Status::InvalidArgument)));
    assert_eq!((NET.close_send)(sender), Status::Success);
    assert_eq!((NET.close_send)(sender), Status::InvalidArgument);
}

#[test]
fn finalizing_an_instance_leaves_the_others_alone() {
    let (stays, goes) = (Network::new(), Network::new());
    let (kept, lost) = (stays.pair().0, goes.pair().0);
    drop(goes);
    let data = Buffer::zeroed(8);
    assert_eq!(test(send(kept, &data).unwrap()), Some(Ok(8)));
    assert_eq!(send(lost, &data), Err(Status::InvalidArgument));
}
