#include "ranks.h"

static MPI_Comm grid, column, graph, adjacent, scattered;

static int kind_of(MPI_Comm comm) {
    int kind;
    MPI_Topo_test(comm, &kind);
    return kind;
}

static void check_cartesian(void) {
    int sizes[2], periodic[2], place[2], from, to, dimensions;
    MPI_Cart_get(grid, 2, sizes, periodic, place);
    CHECK(sizes[0] == ranks && sizes[1] == 1 && periodic[0] && !periodic[1] && place[0] == rank && place[1] == 0);
    MPI_Cart_shift(grid, 1, 1, &from, &to);
    CHECK(from == MPI_PROC_NULL && to == MPI_PROC_NULL);
    MPI_Cart_rank(grid, (int[]){rank + 1, 0}, &to);
    CHECK(to == right);
    MPI_Cartdim_get(column, &dimensions);
    MPI_Cart_shift(column, 0, 1, &from, &to);
    CHECK(dimensions == 1 && from == left && to == right);
}

static void check_distributed(MPI_Comm comm) {
    int sources, targets, weighted, from, from_weight, to, to_weight;
    MPI_Dist_graph_neighbors_count(comm, &sources, &targets, &weighted);
    CHECK(kind_of(comm) == MPI_DIST_GRAPH && sources == 1 && targets == 1 && weighted);
    MPI_Dist_graph_neighbors(comm, 1, &from, &from_weight, 1, &to, &to_weight);
    CHECK(from == left && from_weight == 10 + left && to == right && to_weight == 10 + rank);
}

static void check_all(void) {
    int nodes, edges, neighbour;
    CHECK(kind_of(WORLD) == MPI_UNDEFINED && kind_of(grid) == MPI_CART && kind_of(graph) == MPI_GRAPH);
    check_cartesian();
    MPI_Graphdims_get(graph, &nodes, &edges);
    MPI_Graph_neighbors(graph, rank, 1, &neighbour);
    CHECK(nodes == 2 && edges == 2 && neighbour == right);
    check_distributed(adjacent);
    check_distributed(scattered);
}

static void derive_again(void) {
    MPI_Comm_free(&column);
    MPI_Cart_sub(grid, (int[]){true, false}, &column);
}

int main(void) {
    begin();
    MPI_Comm parent;
    int weight = 10 + rank;
    MPI_Cart_create(WORLD, 2, (int[]){ranks, 1}, (int[]){true, false}, false, &parent);
    MPI_Comm_dup(parent, &grid);
    MPI_Cart_sub(parent, (int[]){true, false}, &column);
    MPI_Comm_free(&parent);
    MPI_Graph_create(WORLD, 2, (int[]){1, 2}, (int[]){1, 0}, false, &graph);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &left, &(int){10 + left}, 1, &right, &weight, MPI_INFO_NULL, false,
                                   &adjacent);
    MPI_Dist_graph_create(WORLD, 1, &rank, (int[]){1}, &right, &weight, MPI_INFO_NULL, false, &scattered);
    run_stages(nothing, check_all, derive_again);
    return end();
}
