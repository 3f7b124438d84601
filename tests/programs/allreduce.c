/* Each rank prints the sum of the squares of 1 to N, and how many ranks share its node.
 * With an argument, the last rank aborts while the others wait for it. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, neighbours, sum;
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == size - 1) MPI_Abort(MPI_COMM_WORLD, 7);
    int square = (rank + 1) * (rank + 1);
    MPI_Allreduce(&square, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    printf("%d of %d: sum %d, %d here\n", rank, size, sum, neighbours);
    MPI_Comm_free(&node);
    return MPI_Finalize();
}
