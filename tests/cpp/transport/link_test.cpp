#include <gtest/gtest.h>
#include <sched.h>

#include <random>

#include "net/sessions.h"
#include "net/socket.h"
#include "net/wait.h"
#include "ranks.h"
#include "transport/shm_link.h"
#include "transport/tcp_link.h"

namespace roundel::transport {
namespace {

enum class Medium { kSharedMemory, kSocket, kTls };

// The ring in shared memory is one page, so that it wraps and fills.
class LinkTest : public testing::TestWithParam<Medium> {
 protected:
  LinkTest() {
    auto [first, second] = net::socket_pair();
    if (GetParam() == Medium::kSharedMemory) {
      const net::Fd segment = ShmLink::create_segment(1);
      writer = std::make_unique<ShmLink>(std::move(first), segment, 0);
      reader = std::make_unique<ShmLink>(std::move(second), segment, 1);
    } else {
      const net::Sessions tls = GetParam() == Medium::kTls ? net::shake_hands() : net::Sessions{};
      writer = std::make_unique<TcpLink>(net::Stream(std::move(first), tls.caller), Seconds{60});
      reader = std::make_unique<TcpLink>(net::Stream(std::move(second), tls.listener), Seconds{60});
    }
  }

  // A wake-up that was lost would show as a timeout.
  static void sleep(Link& link, Need need) {
    if (std::optional<pollfd> entry = link.begin_sleep(need)) {
      EXPECT_TRUE(net::nap({&*entry, 1}, Seconds{20}));
    }
    link.end_sleep();
  }

  std::unique_ptr<Link> writer;
  std::unique_ptr<Link> reader;
};

TEST_P(LinkTest, BytesArriveInOrderWhateverThePieces) {
  std::vector<std::byte> sent(2'000'000);
  std::ranges::generate(
      sent, [random = std::minstd_rand(1)]() mutable { return static_cast<std::byte>(random() >> 8); });
  std::vector<std::byte> received;
  test::on_threads(2, [&](int side) {
    std::minstd_rand random(side + 1);
    for (ConstBytes rest = sent; !rest.empty();) {
      const std::size_t piece = std::min<std::size_t>(rest.size(), 1 + random() % (side == 0 ? 9000 : 16));
      if (side == 0) {
        const std::size_t size =
            writer->send(rest.first(piece / 2), rest.subspan(piece / 2, piece - piece / 2));
        if (size == 0) sleep(*writer, {.room = true});
        rest = rest.subspan(size);
      } else if (ConstBytes arrived = reader->peek(piece); arrived.empty()) {
        sleep(*reader, {.bytes = piece});
      } else {
        ASSERT_GE(arrived.size(), piece);
        arrived = arrived.first(1 + random() % arrived.size());
        received.insert(received.end(), arrived.begin(), arrived.end());
        reader->consume(arrived.size());
        rest = rest.subspan(arrived.size());
      }
    }
  });
  EXPECT_TRUE(received == sent);
}

TEST_P(LinkTest, WhatWasSentOutlivesItsSender) {
  ASSERT_EQ(writer->send(bytes_of(42), {}), sizeof(int));
  writer.reset();
  int value = 0;
  ASSERT_EQ(reader->receive(writable_bytes_of(value)), sizeof(int));
  EXPECT_EQ(value, 42);
  sleep(*reader, {.bytes = 1});
  EXPECT_TRUE(reader->peek(1).empty());
  EXPECT_TRUE(reader->closed());
}

INSTANTIATE_TEST_SUITE_P(All, LinkTest,
                         testing::Values(Medium::kSharedMemory, Medium::kSocket, Medium::kTls));

TEST(CopyPastCache, WritesExactlyItsBytesAtAnyAlignment) {
  std::vector<std::byte> source(300);
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i % 255 + 1);
  for (std::size_t offset = 0; offset < 64; ++offset) {
    for (std::size_t size = 0; size < 200; ++size) {
      std::vector<std::byte> copy(300);
      std::vector<std::byte> expected(300);
      copy_past_cache(copy.data() + offset, source.data() + 3, size);
      copy_bytes(expected.data() + offset, source.data() + 3, size);
      ASSERT_TRUE(copy == expected) << offset << ' ' << size;
    }
  }
}

TEST(ShmLink, KnowsWhenItsPeerSentFromTheSameCore) {
  auto [first, second] = net::socket_pair();
  const net::Fd segment = ShmLink::create_segment(1);
  ShmLink writer(std::move(first), segment, 0);
  const ShmLink reader(std::move(second), segment, 1);
  std::jthread([&] {
    cpu_set_t here{};
    CPU_SET(::sched_getcpu(), &here);
    ASSERT_EQ(::sched_setaffinity(0, sizeof here, &here), 0);
    EXPECT_FALSE(reader.is_on_my_core());
    writer.send(bytes_of('x'), {});
    EXPECT_TRUE(reader.is_on_my_core());
  }).join();
}

}  // namespace
}  // namespace roundel::transport
