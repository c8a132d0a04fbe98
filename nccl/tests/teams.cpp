// Prints what NCCL's header makes of each team that factoring gives, in worlds of up to 12 ranks.
#include <nccl.h>
#include <nccl_device.h>

#include <cstdio>
#include <vector>

static void print(ncclTeam team) { printf("[%d,%d,%d]", team.nRanks, team.rank, team.stride); }

static std::vector<ncclTeam> factors(ncclTeam parent) {
  std::vector<ncclTeam> teams;
  for (int size = 1; size <= parent.nRanks; size++) {
    if (parent.nRanks % size != 0) continue;
    teams.push_back(ncclTeamInnerFactor(parent, size));
    teams.push_back(ncclTeamOuterFactor(parent, size));
  }
  return teams;
}

// One line: the parent, a factor, the factor's ranks in the parent and back, and the difference.
static void describe(ncclTeam parent, ncclTeam factor) {
  printf("[");
  print(parent);
  printf(",");
  print(factor);
  for (auto [to, from] : {std::pair{parent, factor}, std::pair{factor, parent}}) {
    printf(",[");
    for (int rank = 0; rank < from.nRanks; rank++) {
      if (rank > 0) printf(",");
      if (ncclTeamRankIsMember(to, from, rank)) printf("%d", ncclTeamRankToTeam(to, from, rank));
      else printf("null");
    }
    printf("]");
  }
  printf(",[");
  for (int index = 0; index < parent.nRanks - factor.nRanks; index++) {
    printf(index > 0 ? ",%d" : "%d", ncclTeamRankInDifference(parent, factor, index));
  }
  printf("]]\n");
}

int main() {
  for (int size = 1; size <= 12; size++) {
    for (int rank = 0; rank < size; rank++) {
      for (ncclTeam parent : factors(ncclTeam{size, rank, 1})) {
        for (ncclTeam factor : factors(parent)) describe(parent, factor);
      }
    }
  }
}
